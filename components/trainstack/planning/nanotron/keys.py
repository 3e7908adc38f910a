"""The paths of our keys in nanotron's config, nanotron's own keys, and the fixed values of a preset."""

from typing import Any

from trainstack.spec.nanotron import DEGREES

MODEL = "model.model_config"
SCHEDULE = "optimizer.learning_rate_scheduler"
IS_LLAMA = f"{MODEL}.is_llama_config"
IS_QWEN2 = f"{MODEL}.is_qwen2_config"
NO_CHECKS = "general.ignore_sanity_checks"

SHAPE = {
    "layers": f"{MODEL}.num_hidden_layers",
    "hidden": f"{MODEL}.hidden_size",
    "heads": f"{MODEL}.num_attention_heads",
    "kv_heads": f"{MODEL}.num_key_value_heads",
    "ffn": f"{MODEL}.intermediate_size",
    "vocab": f"{MODEL}.vocab_size",
    "tied": f"{MODEL}.tie_word_embeddings",
}
PARALLEL = {ours: f"parallelism.{theirs}" for ours, theirs in DEGREES.items()} | {"zero": "optimizer.zero_stage"}
SIZES = {
    "sequence_length": "tokens.sequence_length",
    "micro_batch": "tokens.micro_batch_size",
    "accumulation": "tokens.batch_accumulation_per_replica",
    "steps": "tokens.train_steps",
}
PLAIN = SIZES | {
    "lr": f"{SCHEDULE}.learning_rate",
    "min_lr": f"{SCHEDULE}.min_decay_lr",
    "warmup_steps": f"{SCHEDULE}.lr_warmup_steps",
    "weight_decay": "optimizer.weight_decay",
    "clip_grad": "optimizer.clip_grad",
    "seed": "general.seed",
    "recompute": "parallelism.recompute_layer",
    "tokenizer": "tokenizer.tokenizer_name_or_path",
    "checkpoint_every": "checkpoints.checkpoint_interval",
    "checkpoint_path": "checkpoints.checkpoints_path",
    "save_initial_state": "checkpoints.save_initial_state",
    "project": "general.project",
    "log_level": "logging.log_level",
    "profiler_path": "profiler.profiler_export_path",
    "benchmark_csv": "general.benchmark_csv_path",
}
USUAL = {"layers": 32, "hidden": 4096, "heads": 32, "ffn": 11008, "vocab": 32000, "cp": 1, "ep": 1, "zero": 0}
"""The values that are assumed where a config leaves these keys out."""
KNOWN = {
    "": "general parallelism model tokens optimizer data_stages checkpoints tokenizer logging metrics_logging "
    "lighteval s3_upload profiler",
    "general": "project run seed step consumed_train_samples benchmark_csv_path ignore_sanity_checks",
    "parallelism": "dp pp tp context_parallel_size expert_parallel_size pp_engine tp_mode recompute_layer "
    "tp_linear_async_communication tp_recompute_allgather",
    "model": "dtype make_vocab_size_divisible_by ddp_bucket_cap_mb init_method model_config",
    "tokens": "sequence_length train_steps micro_batch_size batch_accumulation_per_replica val_check_interval "
    "limit_val_batches limit_test_batches",
    "optimizer": "zero_stage weight_decay clip_grad accumulate_grad_in_fp32 weight_decay_exclude_named_params "
    "optimizer_factory learning_rate_scheduler",
    SCHEDULE: "learning_rate lr_warmup_steps lr_warmup_style lr_decay_style lr_decay_steps lr_decay_starting_step "
    "min_decay_lr",
    "checkpoints": "checkpoints_path checkpoint_interval resume_checkpoint_path save_final_state load_optimizer "
    "load_lr_scheduler save_initial_state checkpoints_path_is_shared_file_system",
    "tokenizer": "tokenizer_name_or_path tokenizer_revision tokenizer_max_length",
    "logging": "log_level log_level_replica iteration_step_info_interval",
}
"""nanotron's keys by section, for the sections whose keys are fixed. A fork may have more."""
_EVERY_MODEL = (
    "bos_token_id eos_token_id pad_token_id hidden_act hidden_size initializer_range intermediate_size vocab_size "
    "max_position_embeddings num_attention_heads num_hidden_layers num_key_value_heads attention_bias pretraining_tp "
    "rms_norm_eps rope_scaling rope_theta rope_interleaved tie_word_embeddings use_cache _attn_implementation "
    "z_loss_enabled z_loss_coefficient"
)
QWEN2_ONLY = (
    "rope_seq_len_interpolation_factor flex_attention_mask sliding_window_size no_rope_layer _fused_rotary_emb "
    "_fused_rms_norm _use_qkv_packed _use_doc_masking log_attn_probs ring_attn_heads_k_stride moe_config"
)
MODEL_KEYS = {
    "is_llama_config": f"is_llama_config {_EVERY_MODEL}",
    "is_qwen2_config": f"is_qwen2_config {_EVERY_MODEL} {QWEN2_ONLY}",
}
"""The keys of a model's section, by the key that names its class."""
STAGE_KEYS = {"": "name start_training_step data sequence_length", "data": "dataset seed num_loading_workers"}
TOKEN_FOLDER_KEYS = (
    "dataset_folder dataset_weights dataset_read_path dataset_max_tokens tokenizer_name vocab_size token_size_in_bytes "
    "return_positions skip_in_stream pad_samples_to_global_batch_size shuffle_files use_old_brrr_dataloader"
)
CHOICES = {
    "parallelism.pp_engine": ("afab", "1f1b"),
    "parallelism.tp_mode": ("ALL_REDUCE", "REDUCE_SCATTER"),
    "model.dtype": ("bfloat16", "float16", "float32", "float64"),
    f"{SCHEDULE}.lr_warmup_style": ("linear", "constant"),
    f"{SCHEDULE}.lr_decay_style": ("linear", "cosine", "1-sqrt"),
}

FIXED: dict[str, Any] = {
    "parallelism.pp_engine": "1f1b",
    "parallelism.tp_mode": "REDUCE_SCATTER",
    "parallelism.tp_linear_async_communication": True,
    "model.dtype": "bfloat16",
    f"{MODEL}.rms_norm_eps": 1e-5,
    "optimizer.accumulate_grad_in_fp32": True,
    f"{SCHEDULE}.lr_warmup_style": "linear",
    f"{SCHEDULE}.lr_decay_style": "cosine",
    "checkpoints.save_final_state": True,
    "tokenizer.tokenizer_name_or_path": "robot-test/dummy-tokenizer-wordlevel",
    "logging.iteration_step_info_interval": 1,
    "model.init_method": {"std": 0.025},
    "optimizer.optimizer_factory": {
        "name": "adamW",
        "adam_beta1": 0.9,
        "adam_beta2": 0.95,
        "adam_eps": 1e-8,
        "torch_adam_is_fused": True,
    },
}
