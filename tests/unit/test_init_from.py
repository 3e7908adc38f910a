"""Reading another model's settings, and what preview makes of them."""

import json

import pytest

from trainstack import RunSpec, estimate_memory
from trainstack.common.errors import TrainstackError
from trainstack.common.names import Scope
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.targets import parse_target
from trainstack_trainer import pretrained
from trainstack_trainer.errors import TrainerError
from trainstack_trainer.options import LlamaShape

SHAPE = LlamaShape(3, 72, 9, 3, 96, 300, True, 100_000.0, 1e-6)
LARGE = LlamaShape(32, 4096, 32, 32, 11008, 65536)


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def model(folder, shape=SHAPE, without=(), **changes):
    config = {key: value for key, value in pretrained.to_config(shape).items() if key not in without}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "model.safetensors").touch()
    return folder


def problems(root, run=(), **keys):
    trainer = {"workload": "llama", "init_from": "./base", "lr": 1e-4, "dtype": "bfloat16"} | keys
    trainer = {key: value for key, value in trainer.items() if value is not None}
    config = {"target": {"kind": "local", "emulate_gpus": 1}, "runs": {"a": {"trainer": trainer, **dict(run)}}}
    return plan_stack(config, Planner(Scope("p", "s", root)), parse_target).problems


def test_both_versions_of_the_config_give_the_same_shape(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100_000}
    assert pretrained.read_shape(model(tmp_path / "4", rope_scaling=None)) == SHAPE
    assert pretrained.read_shape(model(tmp_path / "5", without=["rope_theta"], rope_parameters=rope)) == SHAPE


def test_what_a_config_leaves_out_has_the_default_of_transformers(tmp_path):
    left_out = ["rope_theta", "rms_norm_eps", "num_key_value_heads", "tie_word_embeddings", "head_dim"]
    assert pretrained.read_shape(model(tmp_path / "m", without=left_out)) == LlamaShape(
        3, 72, 9, 9, 96, 300, False, 10_000, 1e-6
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "rope_parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"attention_bias": True, "mlp_bias": True}, "attention_bias is true.*mlp_bias is true"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"head_dim": 16}, "head_dim is 16"),
        ({"model_type": "mistral"}, "sliding_window is 4096"),
        ({"model_type": "gpt2"}, "model_type is gpt2"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_size": "wide"}, '"wide" for hidden_size'),
    ],
)
def test_a_model_that_we_would_compute_differently_is_refused_by_the_setting(tmp_path, changes, named):
    with pytest.raises(TrainerError, match=named):
        pretrained.read_shape(model(tmp_path / "m", **changes))


def test_an_output_folder_is_answered_with_the_checkpoint_in_it(tmp_path):
    (tmp_path / "checkpoints/f/step-00000009").mkdir(parents=True)
    with pytest.raises(TrainerError, match=r"such as .*step-00000009"):
        pretrained.read_shape(tmp_path)


def test_preview_judges_by_the_model_s_shape_and_not_by_the_default(tmp_path):
    model(tmp_path / "base")
    three = {"processes_per_node": 3}
    assert not problems(tmp_path, three, model={"heads": 9}, parallel={"tp": 3}, sequence_length=12)
    (refusal,) = problems(tmp_path, {"processes_per_node": 2}, parallel={"tp": 2})
    assert refusal.blocks_start and "tp 2 does not divide its kv_heads 3" in refusal.message
    (refusal,) = problems(tmp_path, model={"rope_theta": 10_000})
    assert refusal.blocks_start and "model.rope_theta is 10000.0 but it has 100000.0" in refusal.message


def test_preview_refuses_pickled_weights(tmp_path):
    folder = model(tmp_path / "base")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (refusal,) = problems(tmp_path)
    assert refusal.blocks_start and "pickled" in refusal.message


def test_preview_reads_the_hub_s_cache_and_says_nothing_without_it(tmp_path, hub_cache):
    assert not problems(tmp_path, init_from="some/model")
    model(hub_cache / "models--some--model/snapshots/abc", hidden_act="relu")
    (hub_cache / "models--some--model/refs").mkdir()
    (hub_cache / "models--some--model/refs/main").write_text("abc")
    (refusal,) = problems(tmp_path, init_from="some/model")
    assert refusal.blocks_start and "hidden_act" in refusal.message


def test_preview_warns_of_the_default_rate_and_of_a_missing_folder(tmp_path):
    rate, missing = problems(tmp_path, lr=None)
    assert "from scratch" in rate.message and "is not there" in missing.message
    assert not rate.blocks_start and not missing.blocks_start


def test_preview_warns_of_a_folder_that_is_written_as_a_name_on_the_hub(tmp_path):
    model(tmp_path / "models" / "best")
    (found,) = problems(tmp_path, init_from="models/best")
    assert found.warning and "write ./models/best" in found.message


@pytest.mark.parametrize(("run", "warned"), [({}, True), ({"packages": ["transformers"]}, False)])
def test_a_local_preview_warns_of_the_missing_extra(tmp_path, monkeypatch, run, warned):
    monkeypatch.setattr("trainstack.targets.local.target.find_spec", lambda name: name in ("torch", "numpy"))
    messages = [each.message for each in problems(tmp_path, run, init_from="org/model")]
    assert any("huggingface_hub, safetensors" in each and 'extra "hf"' in each for each in messages) is warned


def test_memory_is_estimated_for_the_model_s_shape(tmp_path):
    run = RunSpec(trainer={"workload": "llama", "init_from": "./base"})
    with pytest.raises(TrainstackError, match="cannot be read on this machine"):
        estimate_memory(run, root=tmp_path)
    model(tmp_path / "base", LARGE)
    assert estimate_memory(run, root=tmp_path) == estimate_memory(RunSpec(trainer={"workload": "llama", "model": "7b"}))
    (refusal,) = problems(tmp_path, {"gpus": 1, "gpu_memory": "40Gi"})
    assert refusal.blocks_start and "will run out of memory" in refusal.message


def test_a_sweep_reads_its_model_no_more_often_than_one_run(tmp_path, monkeypatch):
    model(tmp_path / "base")
    reads, read = [], pretrained.read_shape
    monkeypatch.setattr(pretrained, "read_shape", lambda folder: reads.append(folder) or read(folder))
    assert problems(tmp_path) == []
    for_one = len(reads)
    assert problems(tmp_path, {"sweep": {"seed": [1, 2, 3]}}, seed="${{ seed }}") == []
    assert len(reads) == 2 * for_one > 0
