"""`init_from` and `export: hf`, with plain `transformers` at both ends."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.harness.layouts import on
from tests.local.examples import REPOSITORY
from tests.training.test_frameworks import public_model
from trainstack_trainer import export
from trainstack_trainer.checkpoint_files import load_weights, read_checkpoint
from trainstack_trainer.errors import TrainerError
from trainstack_trainer.models.llama import Llama

EXAMPLE = REPOSITORY / "examples" / "fine-tuning"
TEXT = {"data": [str(EXAMPLE / "text")]}
TOKENS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))


def save_tokenizer(folder):
    """Its end token has no usual name, and it begins each text with a start token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<go>", "<x>", "<stop>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train([str(EXAMPLE / "text" / "spring.txt")], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<go> $A", special_tokens=[("<go>", 1)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<go>", eos_token="<stop>")
    wrapped.chat_template = "{{ messages[0].content }}!"
    wrapped.save_pretrained(folder)


def save_model(folder, tied=True, dtype=torch.bfloat16):
    """Its rotary base and epsilon are not ours, and 302 rows do not divide evenly among four ranks."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 46, "num_attention_heads": 4, "num_key_value_heads": 2}
    constants = {"rope_theta": 500.0, "rms_norm_eps": 1e-3, "initializer_range": 0.2}
    config = LlamaConfig(vocab_size=302, num_hidden_layers=2, tie_word_embeddings=tied, **sizes, **constants)
    LlamaForCausalLM(config).to(dtype).save_pretrained(folder, max_shard_size="20KB" if tied else "1GB")
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


def their_logits(folder):
    model, notes = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(notes.values())
    return model(TOKENS).logits.detach()


@torch.no_grad()
def our_logits(checkpoint):
    """As the trainer computes them when it evaluates."""
    model = Llama(read_checkpoint(checkpoint).shape)
    load_weights(checkpoint, model)
    return model(TOKENS)


def last_checkpoint(folder):
    return max(folder.path.glob("checkpoints/*/step-*"))


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "parallel"), [(1, {}), (2, {}), (2, {"zero": 1}), (4, {"zero": 3}), (4, {"tp": 2, "zero": 3})], ids=str
)
def test_a_model_comes_through_every_layout_unchanged(base, folder, ranks, parallel):
    folder.complete(*on(ranks, **parallel, **TEXT, steps=1, lr=0, init_from=str(base), export="hf"))
    assert_close(our_logits(last_checkpoint(folder)), their_logits(base))
    assert torch.equal(their_logits(folder.path / "hf"), their_logits(base))


@pytest.mark.parametrize("parallel", [{"zero": 1}, {"tp": 2}], ids=str)
def test_the_export_has_the_trained_weights(tmp_path, new_folder, parallel):
    keys = {**TEXT, "init_from": str(save_model(tmp_path, False, torch.float16)), "export": "hf", "val_fraction": 0.1}
    alone, folder = new_folder(), new_folder()
    alone.train(on(1, **keys)[0])
    assert folder.complete(*on(2, **parallel, **keys)) == pytest.approx(dict(alone.losses()), abs=1e-4)
    assert_close(their_logits(folder.path / "hf"), our_logits(last_checkpoint(folder)))
    assert (their_logits(folder.path / "hf") - their_logits(tmp_path)).abs().max() > 0.1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize(("ranks", "parallel"), [(1, {}), (2, {}), (2, {"zero": 3}), (2, {"tp": 2})], ids=str)
def test_gpus_fine_tune_validate_and_export_as_the_cpu_does(base, new_folder, ranks, parallel, dtype, tolerance):
    keys = {**TEXT, "init_from": str(base), "export": "hf", "val_fraction": 0.1}
    cpu, gpu = new_folder(), new_folder()
    expected = cpu.complete(*on(1, **keys))
    losses = gpu.complete(*on(ranks, **keys, **parallel, dtype=dtype, device="cuda"))
    assert losses == pytest.approx(expected, abs=tolerance)
    found, wanted = ([line["val_loss"] for line in each.metrics() if "val_loss" in line] for each in (gpu, cpu))
    assert found and found == pytest.approx(wanted, abs=tolerance)
    assert_close(their_logits(gpu.path / "hf"), our_logits(last_checkpoint(gpu)))


def test_a_model_of_bytes_is_exported_in_shards_with_a_tokenizer_of_bytes(folder, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    folder.train(on(1, export="hf", model={"rope_theta": 50, "norm_eps": 0.01})[0])
    hf = folder.path / "hf"
    files = list(hf.glob("*.safetensors"))
    assert len(files) > 4 and len({file.stat().st_mode for file in hf.iterdir()}) == 1
    assert_close(their_logits(hf), our_logits(last_checkpoint(folder)))
    tokenizer, text = AutoTokenizer.from_pretrained(hf), " a , b\x00\x02\xad\n\té 灯台 🙂"
    assert tokenizer(text).input_ids == list(text.encode()) and tokenizer.decode(list(text.encode())) == text
    assert len(tokenizer) == 256
    assert AutoModelForCausalLM.from_pretrained(hf).generation_config.eos_token_id is None


def test_the_exported_tokenizer_ends_as_training_did_and_starts_as_the_model_knows(base, new_folder):
    scratch, tuned = new_folder(), new_folder()
    scratch.train(on(1, **TEXT, steps=1, export="hf", tokenizer=str(base), model={"vocab": 302})[0])
    tuned.train(on(1, **TEXT, steps=1, export="hf", init_from=str(base))[0])
    start, *plain = AutoTokenizer.from_pretrained(base)("Day 3.").input_ids
    for folder, ids, context in ((scratch, plain, 16), (tuned, [start, *plain], 2048)):
        tokenizer = AutoTokenizer.from_pretrained(folder.path / "hf")
        model = AutoModelForCausalLM.from_pretrained(folder.path / "hf")
        assert tokenizer("Day 3.").input_ids == ids and model.config.max_position_embeddings == context
        assert tokenizer.eos_token_id == model.generation_config.eos_token_id == 3
        assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"


def test_a_checkpoint_and_its_export_start_the_same_run(base, new_folder, capsys):
    first, from_checkpoint, from_export = new_folder(), new_folder(), new_folder()
    first.train(on(1, **TEXT, init_from=str(base))[0])
    assert [export.main([str(last_checkpoint(first))]) for _ in range(2)] == [0, 0]
    assert capsys.readouterr().out.count(f"step 6 to {first.path}/hf, in place of the export of step 6") == 1
    from_export.train(on(1, **TEXT, init_from=str(first.path / "hf"))[0])
    losses = from_checkpoint.complete(*on(2, tp=2, **TEXT, init_from=str(last_checkpoint(first))))
    assert losses == pytest.approx(dict(from_export.losses()), abs=1e-4)
    assert losses[1] < first.losses()[0][1] - 0.1


def test_a_run_resumes_and_exports_after_its_source_has_gone(base, tmp_path, new_folder):
    options = on(1, **TEXT, init_from=str(shutil.copytree(base, tmp_path / "base")), export="hf")[0]
    straight, stopped = new_folder(), new_folder()
    straight.train(options)
    assert not stopped.train(options, stop=True) and not (stopped.path / "hf").exists()
    shutil.rmtree(tmp_path / "base")
    stopped.train(options)
    assert stopped.losses() == straight.losses()
    assert (stopped.path / "hf" / "tokenizer.json").exists()


def test_steps_that_are_trained_again_are_exported_again(tmp_path, folder):
    text = tmp_path / "a.txt"
    text.write_text("one text " * 20)
    options = on(1, data=[str(text)], steps=2, checkpoint_every=1, allow_changed_data=True, export="hf")[0]
    folder.train(options)
    (last_checkpoint(folder) / ".metadata").unlink()
    text.write_text("quite different words " * 20)
    folder.train(options)
    assert_close(their_logits(folder.path / "hf"), our_logits(last_checkpoint(folder)))


def test_a_failed_export_leaves_nothing_and_the_next_try_only_exports(folder, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    options = on(1, export="hf")[0]
    (folder.path / "hf").mkdir(parents=True)
    (folder.path / "hf" / "mine.txt").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(TrainerError, match="No space left"):
        patch.setattr("safetensors.torch.save_file", full_disk)
        folder.train(options)
    assert [path.name for path in folder.path.glob("*hf*/*")] == ["mine.txt"]
    folder.train(options)
    assert_close(their_logits(folder.path / "hf"), our_logits(last_checkpoint(folder)))
    assert len(list(folder.path.glob("hf-before-*/mine.txt"))) == 1

    written = (folder.path / "hf").stat().st_ino
    folder.train(options)
    assert (folder.path / "hf").stat().st_ino == written
    folder.train({**options, "seed": 1}, fingerprint="other")
    assert json.loads((folder.path / "hf" / "trainstack.json").read_text())["fingerprint"] == "other"
    assert len(list(folder.path.glob("hf-before-*"))) == 1


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda tensors: tensors.pop(NORM), {}, f"its weights lack {NORM}"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.ones(302)}), {}, "our Llama has no lm_head.bias"),
        (lambda tensors: tensors.update({NORM: torch.ones(32, dtype=torch.int8)}), {}, "quantised, as I8"),
        (lambda tensors: tensors.update({NORM: torch.ones(64)}), {}, r"has the shape \[64\]"),
        (len, {"tie_word_embeddings": True}, "lm_head.weight differs from the embeddings"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused(tmp_path, folder, change, config, message):
    tensors = load_file(save_model(tmp_path, tied=False) / "model.safetensors")
    change(tensors)
    save_file(tensors, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | config))
    with pytest.raises(TrainerError, match=message):
        folder.train(on(1, **TEXT, init_from=str(tmp_path))[0])


def test_a_shard_that_is_cut_short_is_named(base, tmp_path, folder):
    shard = min(shutil.copytree(base, tmp_path / "base").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(TrainerError, match=f"cannot read .*{shard.name}"):
        folder.train(on(1, **TEXT, init_from=str(shard.parent))[0])


def test_a_public_model_is_read_by_its_name_and_gives_its_own_logits(folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not (source := public_model(name)):
        pytest.skip("the Hub does not answer")
    options = {"workload": "llama", "init_from": name, "steps": 1, "lr": 0, "micro_batch": 1, "sequence_length": 32}
    (process,) = folder.start({**options, **TEXT, "export": "hf"}, 1, HF_HUB_CACHE=str(Path(source).parents[2]))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    theirs = their_logits(source)
    assert torch.equal(their_logits(folder.path / "hf"), theirs)
    assert_close(our_logits(last_checkpoint(folder)), theirs)
    shutil.rmtree(folder.path)


@pytest.mark.targets("local")
def test_the_example_generates_text_with_the_best_of_three_rates(base, project):
    text = (REPOSITORY / "stacks" / "Pulumi.fine-tuning.yaml").read_text()
    assert text[text.index("config:") :] in (REPOSITORY / "docs" / "fine-tuning.md").read_text()
    runs = yaml.safe_load(text)["config"]["runs"]
    runs["tune"]["trainer"]["init_from"] = "./base"
    shutil.copytree(base, project.path / "base")
    shutil.copytree(EXAMPLE, project.path / "examples" / "fine-tuning")
    project.write(runs)
    project.up()
    points = [status for name, status in project.status().items() if name != "generate"]
    best = min(points, key=lambda status: status["metrics"]["val_loss"])
    assert len({status["metrics"]["val_loss"] for status in points}) == 3
    log = project.trainstack("logs", "generate")
    assert f"best: {best['output']}," in log and "Day 81." in log.partition("text:")[2]
