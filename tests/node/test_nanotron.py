"""How the launcher starts and resumes nanotron. The script stands in for it, and reports what it was given."""

import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

COUNTS = "consumed_tokens_per_dataset_folder"
STAND_IN = """
import json, os, pathlib, sys, yaml
config = yaml.safe_load(open(sys.argv[2]))
dataset = config["data_stages"][-1]["data"]["dataset"] or {}
seen = {"config": config, "path": os.environ["PATH"]}
seen["folders"] = {name: os.path.realpath(name) for name in dataset.get("dataset_folder", [])}
if resume := config["checkpoints"].get("resume_checkpoint_path"):
    saved = pathlib.Path(resume, pathlib.Path(resume, "latest.txt").read_text())
    seen["weights"] = (saved / "model" / "weights").read_text()
    seen["metas"] = json.loads((saved / "checkpoint_metadata.json").read_text())["metas"]
pathlib.Path(os.environ["TRAINSTACK_OUTPUT"], "seen.json").write_text(json.dumps(seen))
sys.exit(int(os.environ.get("EXIT", 0)))
"""
BROKEN = {
    "models/llama.py": "made = parametrizator_cls(config=config.model)",
    "scaling/parametrization.py": "self.std = config.model.init_method.std",
}
MENDED = BROKEN | {"models/llama.py": "# parametrizator_cls(config=config.model)\nparametrizator_cls(config=config)"}
BEFORE_THE_BUG = BROKEN | {"scaling/parametrization.py": "self.std = config.init_method.std"}


@pytest.fixture
def config(run):
    """The config of a preset run of 10 steps, which a test may change before it starts the run."""
    (run.folder / "run_train.py").write_text(STAND_IN)
    made = {
        "model": {"model_config": {"is_qwen2_config": True}, "init_method": {"std": 0.02}},
        "parallelism": {"dp": 1},
        "optimizer": {"learning_rate_scheduler": {"learning_rate": 0.4, "min_decay_lr": 0.04}},
        "tokens": {"train_steps": 10, "sequence_length": 8, "micro_batch_size": 1, "batch_accumulation_per_replica": 1},
        "tokenizer": {"tokenizer_name_or_path": "gpt2"},
        "checkpoints": {"checkpoints_path": "saved"},
        "data_stages": [{"name": "a", "start_training_step": 1, "data": {"dataset": None}}],
    }
    run.set(entry={"kind": "nanotron", "path": str(run.folder / "run_train.py"), "config": made, "prefers_llama": True})
    return made


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def save(folder, step, counts=None, model="is_qwen2_config"):
    stage = {"consumed_train_samples": step, "sequence_length": 8, COUNTS: counts or {}}
    metas = {"last_train_step": step, "consumed_tokens_total": step * 8, "data_stages": [stage]}
    files = {
        f"{step}/model/weights": f"of step {step}",
        f"{step}/checkpoint_metadata.json": json.dumps({"metas": metas}),
        "latest.txt": str(step),
        f"{step}/model_config.json": json.dumps({model: True}),
    }
    return write(folder, files) / str(step)


def use_tokens(config, folder, metadata="gpt2|2", sequences=10):
    write(folder, {"a.ds": "xx" * 9 * sequences} | ({"a.ds.metadata": f"{metadata}\n90\n"} if metadata else {}))
    config["data_stages"][0]["data"]["dataset"] = {"dataset_folder": [str(folder)]}
    return folder


def train(run):
    assert run.finish() == 0, run.log()
    return run.read("seen.json")


def model_of(seen):
    (name,) = seen["config"]["model"]["model_config"]
    return name


@pytest.mark.parametrize(
    ("source", "model"),
    [(BROKEN, "is_qwen2_config"), (MENDED, "is_llama_config"), (BEFORE_THE_BUG, "is_llama_config")],
    ids=["upstream", "mended", "older"],
)
def test_a_preset_is_a_llama_wherever_nanotron_can_start_one(run, config, source, model):
    write(run.folder / "nanotron", source | {"__init__.py": "raise SystemExit('it must not be imported')"})
    assert model_of(train(run)) == model


@pytest.mark.parametrize(("source", "saved"), [(BROKEN, "is_llama_config"), (MENDED, "is_qwen2_config")])
def test_a_preset_resumes_as_the_class_that_it_was_saved_as(run, config, source, saved):
    write(run.folder / "nanotron", source | {"__init__.py": ""})
    save(run.output / "saved", 4, model=saved)
    seen = train(run)
    assert (model_of(seen), seen["weights"]) == (saved, "of step 4")


def test_a_preset_that_starts_from_other_weights_takes_their_class(run, config):
    config["model"]["init_method"] = {"path": str(save(run.folder / "base", 4, model="is_llama_config"))}
    assert model_of(train(run)) == "is_llama_config"


def test_a_class_that_the_user_chose_stays(run, config):
    write(run.folder / "nanotron", MENDED | {"__init__.py": ""})
    del run.manifest["entry"]["prefers_llama"]
    assert model_of(train(run)) == "is_qwen2_config"


@pytest.mark.parametrize("counts", [{}, {"(no folder)": 16}], ids=["first resume", "second resume"])
def test_random_tokens_resume_with_counts_that_add_up_and_the_checkpoint_unchanged(run, config, counts):
    saved = save(run.output / "saved", 4, counts)
    before = {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}
    seen = train(run)
    assert sum(seen["metas"]["data_stages"][0][COUNTS].values()) == seen["metas"]["consumed_tokens_total"] == 32
    assert seen["weights"] == "of step 4" and f"nanotron resumes from {saved}" in run.log()
    assert {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("peak_key", "rates", "floor"),
    [("lr", [0.1, 0.1], 0.01), ("initial_lr", [0.1, 0.1], 0.04), ("lr", [0.1, 0.2], 0.04)],
    ids=["upstream", "mended", "a rate for each parameter"],
)
def test_the_least_rate_is_scaled_only_where_a_resumed_nanotron_scales_it_back(run, config, peak_key, rates, floor):
    source = {
        "__init__.py": "",
        "trainer.py": "load_optimizer(a=b)\n# Next\nself.lr_scheduler = build()",
        "helpers.py": f'schedule(lr=param_group["{peak_key}"])',
    }
    write(run.folder / "nanotron", source)
    (folder := save(run.output / "saved", 4) / "lr_scheduler").mkdir()
    with zipfile.ZipFile(folder / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"base_lrs": [0.4, 0.4], "last_epoch": 4, "_last_lr": rates}, 2))
    assert train(run)["config"]["optimizer"]["learning_rate_scheduler"]["min_decay_lr"] == pytest.approx(floor)
    assert yaml.safe_load((run.output / "nanotron.yaml").read_text())["optimizer"] == config["optimizer"]


def test_the_initial_state_resumes_with_its_weights_alone(run, config):
    save(run.output / "saved", 0)
    seen = train(run)
    loads = [seen["config"]["checkpoints"][key] for key in ("load_optimizer", "load_lr_scheduler")]
    assert (seen["weights"], loads) == ("of step 0", [False, False])


def test_nanotron_gets_a_token_folder_under_a_path_with_s3_in_it(run, config):
    folder = use_tokens(config, run.folder / "web")
    ((name, real),) = train(run)["folders"].items()
    assert "s3" in name and real == str(folder.resolve()) and (folder / "a.ds").exists()
    kept = yaml.safe_load((run.output / "nanotron.yaml").read_text())
    assert kept["data_stages"] == config["data_stages"]


@pytest.mark.parametrize("prefix", ["", "/gone/s3-link-3"], ids=["its own path", "an earlier link"])
def test_a_folder_s_count_follows_it_to_this_try_s_link(run, config, prefix):
    folder = use_tokens(config, run.folder / "web")
    save(run.output / "saved", 4, {f"{prefix}{folder}": 32})
    seen = train(run)
    assert seen["metas"]["data_stages"][0][COUNTS] == dict.fromkeys(seen["folders"], 32)


def test_nanotron_compiles_its_loader_with_the_run_s_python(run, config):
    use_tokens(config, run.folder / "web")
    python = write(run.folder / "env", {"pyvenv.cfg": "", "bin/python": f'#!/bin/sh\nexec "{sys.executable}" "$@"'})
    (python / "bin/python").chmod(0o755)
    assert train(run.set(python=str(python / "bin/python")))["path"].startswith(f"{python}/bin:")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "such as `gpt2|2`"), ("openai-community/gpt2|2", "openai-community/gpt2, and the run has gpt2")],
)
def test_bad_metadata_fails_before_nanotron_starts(run, config, metadata, message):
    use_tokens(config, run.folder / "web", metadata)
    assert run.finish() == 1
    assert message in run.record().error and not (run.output / "seen.json").exists()


def test_only_the_last_stage_needs_its_folder(run, config):
    stated = {"dataset_folder": ["/gone"], "tokenizer_name": "gpt2", "vocab_size": 9, "token_size_in_bytes": 2}
    config["data_stages"][0]["data"]["dataset"] = stated
    assert run.finish() == 1 and "/gone cannot be read on this node" in run.record().error
    config["data_stages"].append({"name": "b", "start_training_step": 5, "data": {"dataset": None}})
    assert train(run)["config"]["data_stages"][0]["data"]["dataset"] == stated


def test_too_little_data_is_said_in_the_log(run, config):
    use_tokens(config, run.folder / "web", sequences=9)
    train(run)
    assert "holds 9 sequences, and the run reads 10" in run.log()


def test_a_run_that_died_after_its_last_save_completes_without_nanotron(run, config):
    config["checkpoints"]["checkpoints_path"] = str(folder := run.folder / "elsewhere")
    assert run.finish(env={"EXIT": "1"}) == 1
    (run.output / "seen.json").unlink()
    save(folder, 10)
    assert (run.finish(), run.record().state) == (0, "completed")
    assert "nothing left to train" in run.log() and not (run.output / "seen.json").exists()


def test_a_last_save_under_an_earlier_release_counts_too(run, config):
    save(run.output / "saved", 10)
    assert run.finish() == 0 and "nothing left to train" in run.log()


@pytest.mark.parametrize("is_marked", [True, False])
def test_another_run_s_last_save_is_not_this_run_s_result(run, config, is_marked):
    train(run)
    if not is_marked:
        (run.output / "saved" / ".trainstack-run").unlink()
    save(run.output / "saved", 10)
    assert run.set(fingerprint="def456").finish() == 1
    assert "already holds step 10 of another run" in run.record().error


def test_a_script_of_the_user_s_own_still_runs_after_the_last_save(run, config):
    run.manifest["entry"]["path"] = str((run.folder / "run_train.py").rename(run.folder / "train_and_export.py"))
    save(run.output / "saved", 10)
    assert train(run)["weights"] == "of step 10"


def cut_off(run, *steps):
    *_, last = [save(run.output / "saved", step) for step in steps]
    later = Path(run.output, "saved", "latest.txt").stat().st_mtime + 1
    os.utime(last / "model" / "weights", (later, later))


def test_a_last_save_that_was_cut_off_is_trained_again(run, config):
    cut_off(run, 2, 8, 10)
    assert train(run)["weights"] == "of step 8" and "the steps after 8 are trained again" in run.log()


def test_a_runs_only_checkpoint_is_not_given_up_on_a_suspicion(run, config):
    cut_off(run, 10)
    assert run.finish() == 1 and "If they are whole, `touch`" in run.record().error
    assert (run.output / "saved" / "latest.txt").read_text() == "10"


def test_a_starting_checkpoint_that_is_not_there_fails_the_run(run, config):
    config["checkpoints"]["resume_checkpoint_path"] = str(run.folder / "mistyped")
    assert run.finish() == 1 and "mistyped, which holds no checkpoint" in run.record().error
    config["checkpoints"]["resume_checkpoint_path"] = "saved"
    (run.folder / "run_train.py").write_text("")
    assert run.finish() == 0
