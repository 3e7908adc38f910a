import json
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.stacks import plan
from trainstack import RunSpec
from trainstack.common.names import Scope
from trainstack.planning.manifest import manifest
from trainstack.planning.nanotron.config import lookup
from trainstack.planning.planner import Planner
from trainstack.planning.sizing import llama_run
from trainstack.planning.stack import plan_stack
from trainstack.planning.stack_file import Project
from trainstack.targets import parse_target
from trainstack_trainer.node.errors import Failure
from trainstack_trainer.node.nanotron import write_config, yaml_text

ROOT = Path(__file__).parents[2]
SAMPLES = Path(os.environ.get("TEST_DATA", os.devnull)) / "nanotron"
LLAMA = {"model": {"model_config": {"is_llama_config": True}}}
QWEN2 = {"model": {"model_config": {"is_qwen2_config": True}}}
OWN = """
general: {project: own, note: "${{ output }} é", since: 2026-01-01}
parallelism: {dp: 8, tp: 2, pp: 1}
model:
  init_method: {std: 0.02}
  model_config: {hidden_size: 64, num_attention_heads: &heads 4, num_key_value_heads: *heads, num_hidden_layers: 2}
tokens: {sequence_length: 128, micro_batch_size: 3, batch_accumulation_per_replica: 1, train_steps: 1e3}
optimizer:
  optimizer_factory: {name: adamW}
  learning_rate_scheduler: {learning_rate: 1e-4, lr_warmup_style: linear}
checkpoints: {checkpoints_path: saved, checkpoint_interval: 10, resume_checkpoint_path: /base, load_optimizer: false}
data_stages:
- &first {name: a, start_training_step: 1, data: {dataset: null, seed: 1}}
- {<<: *first, name: b, start_training_step: 500}
"""
NOTES = ', note: "${{ output }} é", since: 2026-01-01'
"""The keys of `OWN` that nanotron does not have."""


class Bench:
    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out"
        self.output.mkdir()

    def stack(self, entry, target=None, **keys):
        run = {"nanotron": entry, "workdir": "/nanotron", **keys}
        config = {"target": {"kind": "slurm", "root": "/runs", **(target or {})}, "runs": {"a": run}}
        return plan_stack(config, Planner(Scope("p", "s", self.folder)), parse_target)

    def plan(self, entry, **keys):
        stack = self.stack(entry, **keys)
        assert [str(problem) for problem in stack.problems if not problem.warning] == []
        return stack.runs["a"]

    def file(self, text=OWN):
        (self.folder / "own.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return {"config": "own.yaml"}

    def tokens(self, name="web", metadata="gpt2|2", sequences=16):
        """An entry of one step, which reads 16 sequences from a new token folder."""
        (folder := self.folder / name).mkdir()
        if sequences:
            (folder / "a.ds").write_bytes(bytes(2 * 9 * sequences))
        if metadata:
            (folder / "a.ds.metadata").write_text(f"{metadata}\n144\n144 T")
        return {"model": "tiny", "steps": 1, "sequence_length": 8, "dataset_folder": str(folder), "tokenizer": "gpt2"}

    def written(self, entry):
        """The config as nanotron's reader gets it."""
        sent = json.loads(json.dumps(manifest(self.plan(entry), variables={}, code={})))
        path = write_config(sent["entry"]["config"], {"output": str(self.output), "node_rank": "0"}, self.folder)
        assert (self.output / "nanotron.yaml").read_text() == path.read_text()
        return yaml.safe_load(path.read_text())


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def sample(name):
    if not (SAMPLES / name).exists():
        pytest.skip("nanotron's sample configs are not in TEST_DATA")
    return SAMPLES / name


def leaves(value, path=()):
    if not isinstance(value, dict | list) or not value:
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, item in items for place, leaf in leaves(item, (*path, key)).items()}


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("custom", 32_248_512),
        ("160m", 213_928_704),
        ("70B", 69_526_102_016),
        ({"size": "7b", "kv_heads": 8, "ffn": 14336, "vocab": 128256}, 8_030_261_248),
        (
            {"layers": 30, "hidden": 576, "heads": 9, "kv_heads": 3, "ffn": 1536, "vocab": 49152, "tied": True},
            134_515_008,
        ),
    ],
)
def test_both_entries_count_the_same_parameters(model, parameters):
    assert llama_run(RunSpec(nanotron={"model": model})).parameters == parameters
    assert llama_run(RunSpec(trainer={"workload": "llama", "model": model})).parameters == parameters


def test_only_replicas_add_tokens():
    run = llama_run(RunSpec(nanotron={"model": "1b", "parallel": {"dp": 8, "tp": 2, "cp": 2}, "recompute": True}))
    assert (run.batch, run.tokens_per_step, run.tokens, run.recompute) == (128, 524_288, 5_242_880_000, True)
    assert llama_run(RunSpec(trainer="llama", gpus=4)).batch == 32
    assert llama_run(RunSpec(trainer="mlp")) is None


@pytest.mark.parametrize(
    ("parallel", "keys", "layout"),
    [
        ({}, {}, (1, 1, 1)),
        ({"dp": 2, "tp": 2}, {}, (1, 4, 2)),
        ({"dp": 4, "tp": 2, "pp": 4}, {}, (4, 8, 4)),
        ({"dp": 8}, {"gpus_per_node": 4}, (2, 4, 8)),
        ({"dp": 8}, {"nodes": 4}, (4, 2, 8)),
        ({"tp": 2}, {"nodes": 2}, (2, 8, 8)),
        ({"tp": 2}, {"gpus": 32}, (4, 8, 16)),
        ({"tp": 8, "pp": 2}, {"gpus_per_node": 8}, (2, 8, 1)),
        ({"dp": 2}, {"gpus": 0}, (2, 0, 2)),
    ],
)
def test_nodes_follow_from_the_degrees(bench, parallel, keys, layout):
    spec = bench.plan({"model": "1b", "parallel": parallel}, **keys).spec
    assert (spec.node_count, spec.node_gpus, llama_run(spec).dp) == layout


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({"model": None}, {}, "name a `model`"),
        ({"model": "2b"}, {}, "unknown choice"),
        ({"parallel": {"dp": 4}}, {"gpus": 8}, "dp 4 = 4 ranks, but the run has 1 node x 8 = 8"),
        ({"parallel": {"dp": 11}}, {}, "dp 11 = 11 ranks, but the run has 2 nodes"),
        ({"parallel": {"dp": 2**30}}, {}, "more than 10000 nodes"),
        ({"parallel": {"zero": 4}}, {}, "at most 3"),
        ({"parallel": {"tp": 16}, "model": "70b"}, {}, "tp 16 does not divide kv_heads 8"),
        ({"parallel": {"tp": 2}, "model": {"ffn": 191}}, {}, "does not divide ffn 191"),
        ({"parallel": {"tp": 2}, "sequence_length": 99}, {}, "does not divide sequence_length 99"),
        ({"parallel": {"tp": 2}}, {"env": {"CUDA_DEVICE_MAX_CONNECTIONS": 8}}, "tp 2 needs it to be 1"),
        ({"parallel": {"pp": 4}, "model": "tiny"}, {}, "more than the 2 layers"),
        ({"parallel": {"pp": 4}, "accumulation": 2}, {}, "accumulation of at least 3"),
        ({"steps": 100, "warmup_steps": 1000}, {}, "longer than the 100 steps"),
        ({"steps": 5, "profiler_path": "p"}, {}, "profiling takes 6 steps"),
        ({"dataset": "a"}, {}, "Add `tokenizer`"),
        ({"dataset": "a", "dataset_folder": "b", "tokenizer": "t"}, {}, "Keep one"),
        ({"dataset": "a", "tokenizer": "t", "model": {"vocab": 257}, "parallel": {"tp": 2}}, {}, "padded to 258"),
        ({"dataset_folder": "${{ storage.d }}", "tokenizer": "t"}, {}, "is not mounted"),
        ({"overrides": {"parallelism": {"tp_mode": "ALL_REDUCE"}}}, {}, "needs `tp_mode: REDUCE_SCATTER`"),
        ({"overrides": {"parallelism": {"tp": 2}}}, {}, "Set `parallel.tp` instead"),
        ({"overrides": {"model": {"model_config": {"hidden_size": 2000}}}}, {}, "head's size must be even"),
        ({"overrides": {"tokens": {"train_steps": 0}}}, {}, "`tokens.train_steps` is 0"),
        ({"script": "gone.py"}, {"workdir": None}, 'nanotron.script = "gone.py": there is no file'),
        ({}, {"launcher": "none"}, "Use torchrun or direct"),
    ],
)
def test_each_mistake_gets_one_error(bench, entry, keys, message):
    (error,) = [each for each in bench.stack({"model": "1b", **entry}, **keys).problems if not each.warning]
    assert message in str(error)


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({"parallel": {"ep": 2}}, {}, "not to start with ep 2"),
        ({"parallel": {"cp": 2}}, {}, "only for a Qwen2"),
        ({"parallel": {"dp": 2, "zero": 1}}, {}, "accumulate_grad_in_fp32: false"),
        ({"parallel": {"zero": 2}}, {}, "no ZeRO stage 2"),
        ({"overrides": {"optimiser": {}}}, {}, "Did you mean `optimizer`?"),
        ({"overrides": {"optimizer": {"weight_decy": 0}}}, {}, "Did you mean `weight_decay`?"),
        ({"overrides": {"model": {"model_config": {"rope_teta": 1}}}}, {}, "Did you mean `rope_theta`?"),
        ({"overrides": LLAMA}, {}, "fails to start a Llama from random weights"),
        ({"parallel": {"pp": 2}}, {}, "fails after the first step with pp 2"),
        ({"overrides": {"optimizer": {"optimizer_factory": {"name": "sgd"}}}}, {}, "this run cannot resume"),
        ({"parallel": {"pp": 2}, "overrides": QWEN2}, {}, "fails to run a Qwen2 with pp 2"),
        ({"dataset": "wiki", "tokenizer": "gpt2"}, {}, "fails on a Hugging Face dataset"),
        ({"benchmark_csv": "b.csv", "sanity_checks": True}, {}, "fail with a benchmark, so they are off"),
        ({"benchmark_csv": "b.csv", "overrides": {"general": {"ignore_sanity_checks": False}}}, {}, "from `overrides`"),
        ({"checkpoint_every": 50}, {"time_limit": "1h", "slurm": {"continuations": 2}}, "loses up to 50 steps"),
        ({"parallel": {"dp": 8}}, {"gpus_per_node": 4}, "fails with 8 ranks on 2 nodes"),
        ({}, {"gpus": 0}, "only on GPUs"),
        ({}, {"workdir": None}, "will not find run_train.py"),
    ],
)
def test_what_nanotron_is_known_not_to_run_gets_a_warning(bench, entry, keys, message):
    (problem,) = bench.stack({"model": "1b", **entry}, **keys).problems
    assert problem.warning and message in str(problem)


def test_options_reach_the_config_and_the_environment(bench):
    entry = {"model": "1b", "dataset": "wiki", "text_column": "body", "tokenizer": "gpt2", "seed": 7, "steps": 50}
    entry |= {"lr": "1e-5", "sanity_checks": False, "recompute": True, "benchmark_csv": "${{ output }}/b.csv"}
    entry["overrides"] = {"optimizer": {"optimizer_factory": {"name": "sgd"}}, "model": {"init_method": {"path": "/m"}}}
    config = bench.written(entry)
    dataset = {"hf_dataset_or_datasets": "wiki", "hf_dataset_splits": "train", "text_column_name": "body"}
    assert config["data_stages"][0]["data"] == {"dataset": dataset, "seed": 7}
    general = {"project": "nanotron", "run": "a", "seed": 7, "ignore_sanity_checks": True}
    assert config["general"] == general | {"benchmark_csv_path": f"{bench.output}/b.csv"}
    schedule = config["optimizer"]["learning_rate_scheduler"]
    assert (schedule["learning_rate"], schedule["min_decay_lr"], schedule["lr_warmup_steps"]) == (1e-5, 1e-6, 5)
    assert config["parallelism"]["recompute_layer"] is True
    assert (config["optimizer"]["optimizer_factory"], config["model"]["init_method"]) == (
        {"name": "sgd"},
        {"path": "/m"},
    )
    sent = manifest(bench.plan(entry | {"wandb": True}), variables={}, code={})
    assert sent["env"] == {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "NANOTRON_BENCHMARK": "1"}


def test_a_preset_writes_only_what_nanotron_s_own_launcher_writes(bench):
    theirs = leaves(yaml.safe_load(sample("launcher_default.yaml").read_text()))
    data = {"dataset_folder": "ds", "tokenizer": "robot-test/dummy-tokenizer-wordlevel"}
    ours = leaves(bench.written({"model": "custom", "parallel": {"dp": 8, "tp": 2}, "overrides": LLAMA, **data}))
    different = {path[-1] for path, value in ours.items() if (theirs[path], type(theirs[path])) != (value, type(value))}
    assert different == {"run", "name", "checkpoints_path"}


@pytest.mark.parametrize(("name", "gpus"), [("launcher_default", 16), ("config_qwen", 4), ("config_tiny_llama", 8)])
def test_nanotron_s_own_configs_run_as_they_are(bench, name, gpus):
    path = sample(f"{name}.yaml")
    assert bench.plan({"config": str(path)}).spec.gpu_count == gpus
    expected = yaml.safe_load(path.read_text())
    expected["checkpoints"]["checkpoints_path"] = str(bench.output / expected["checkpoints"]["checkpoints_path"])
    assert bench.written({"config": str(path)}) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_as_it_was_meant(bench, encoding):
    entry = bench.file(OWN.replace("\n", "\r\n").encode(encoding))
    config, plan = bench.written(entry), bench.plan(entry)
    assert config["general"] == {"project": "own", "note": "${{ output }} é", "since": "2026-01-01", "run": "a"}
    assert lookup(config, "optimizer.learning_rate_scheduler.learning_rate") == 1e-4
    assert config["parallelism"] == {"dp": 8, "tp": 2, "pp": 1}
    assert repr(config["tokens"]["train_steps"]) == "1000"
    assert config["data_stages"][1]["data"] == {"dataset": None, "seed": 1}
    assert (plan.spec.node_count, plan.spec.node_gpus, llama_run(plan.spec, plan.run_files).batch) == (2, 8, 24)


def test_a_file_may_be_written_loosely(bench):
    loose = OWN.replace("load_optimizer: false", "load_optimizer: no").replace("1e3", "1_000") + "---\n"
    assert bench.written(bench.file(loose)) == bench.written(bench.file())


def test_a_file_s_values_and_the_keys_over_it_are_in_the_fingerprint(bench):
    first = bench.plan(bench.file()).fingerprint
    assert bench.plan(bench.file(f"# A comment\n{OWN}")).fingerprint == first
    assert bench.plan(bench.file(OWN.replace("project: own", "project: new"))).fingerprint != first
    assert bench.plan(bench.file() | {"micro_batch": 2}).fingerprint != first
    assert bench.plan({"model": "1b"}).fingerprint == bench.plan({"model": "1b", "micro_batch": 2}).fingerprint


@pytest.mark.parametrize(
    ("entry", "fingerprint"),
    [
        ({"model": "1b"}, "61dd654324f39465c732c31d800db627"),
        ({"model": "1b", "sanity_checks": True}, "61dd654324f39465c732c31d800db627"),
        ({"model": "1b", "sanity_checks": False}, "7c74ca409514ce633a9805baf3e021fe"),
        ({"model": "1b", "benchmark_csv": "b.csv"}, "5f6da0368ffd1d8b273a974a04adb3ac"),
        ({"model": "1b", "parallel": {"dp": 2, "zero": 1}}, "c2ea4931e5c71b75e32891546eb293bd"),
        ({"model": "1b", "dataset_folder": "/tokens", "tokenizer": "t"}, "a1f8769c852cf26766fea3fcd90fa53a"),
        ({"config": "own.yaml"}, "e662b0a982368a2a77773f861f34bd75"),
        ({"config": "own.yaml", "sanity_checks": True}, "d980df6c8ac029b79fd1eed9cb51680d"),
    ],
)
def test_fingerprints_are_those_of_the_first_release(bench, entry, fingerprint):
    bench.file()
    assert bench.plan(entry).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("entry", "checks"),
    [
        ({}, True),
        ({"parallel": {"zero": 1}}, True),
        ({"parallel": {"zero": 1, "dp": 2}}, False),
        ({"benchmark_csv": "b.csv"}, False),
    ],
)
def test_sanity_checks_are_off_where_they_fail_whether_or_not_their_default_is_written(bench, entry, checks):
    config = bench.written({"model": "1b", **entry})
    assert config["general"]["ignore_sanity_checks"] is not checks
    assert bench.written({"model": "1b", "sanity_checks": True, **entry}) == config


def test_a_file_keeps_its_sanity_checks_except_in_a_benchmark(bench):
    entry = bench.file(OWN.replace(NOTES, ", ignore_sanity_checks: false"))
    assert bench.written(entry | {"benchmark_csv": "b.csv"})["general"]["ignore_sanity_checks"] is True
    (problem,) = bench.stack(entry | {"parallel": {"zero": 1}}).problems
    assert problem.warning and "ZeRO 1 and dp above 1. Set `sanity_checks: false`" in str(problem)


@pytest.mark.parametrize(
    ("entry", "key", "node_may_choose"),
    [
        ({}, "is_qwen2_config", True),
        ({"overrides": QWEN2}, "is_qwen2_config", False),
        ({"overrides": {"model": {"model_config": {"no_rope_layer": 4}}}}, "is_qwen2_config", False),
        ({"overrides": LLAMA}, "is_llama_config", False),
        ({"parallel": {"pp": 2}}, "is_llama_config", False),
        ({"overrides": {"model": {"init_method": {"use_mup": True}}}}, "is_llama_config", False),
        ({"config": "own.yaml"}, "is_llama_config", False),
        ({"config": "own.yaml", "overrides": QWEN2}, "is_qwen2_config", False),
    ],
)
def test_a_config_names_one_class_of_model(bench, entry, key, node_may_choose):
    bench.file(OWN.replace("hidden_size: 64", "is_llama_config: true, hidden_size: 64"))
    sent = manifest(bench.plan({"model": "1b", **entry}), variables={}, code={})["entry"]
    assert [name for name in sent["config"]["model"]["model_config"] if name.startswith("is_")] == [key]
    assert sent.get("prefers_llama", False) is node_may_choose


def test_a_file_that_nanotron_cannot_start_gets_a_warning_for_each_cause(bench):
    text = OWN.replace(NOTES, "").replace("pp: 1", "pp: 1, moe_layer_recompute: false").replace("seed: 1", "sead: 1")
    problems = bench.stack(bench.file(text.replace("resume_checkpoint_path: /base, ", ""))).problems
    causes = ["a Llama from random weights", "last of the 2 `data_stages`", "moe_layer_recompute", "mean `seed`?"]
    for problem, cause in zip(problems, causes, strict=True):
        assert problem.warning and problem.path == ("runs", "a", "nanotron", "config") and cause in problem.message


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ({"metadata": None}, "no *.metadata file"),
        ({"metadata": "gpt2"}, "such as `gpt2|2`"),
        ({"metadata": "openai-community/gpt2|2"}, "openai-community/gpt2, and the run has gpt2"),
        ({"sequences": 0}, "has no *.ds file"),
    ],
)
def test_a_token_folder_that_nanotron_cannot_read_blocks_only_a_start(bench, folder, message):
    assert message in bench.plan(bench.tokens(**folder)).blocker


@pytest.mark.parametrize("keys", [{"target": {"host": "login"}}, {"setup": "./tokenize"}])
def test_a_bad_token_folder_is_a_warning_if_the_node_may_see_another(bench, keys):
    (problem,) = bench.stack(bench.tokens(metadata=None), **keys).problems
    assert problem.warning and not problem.blocks_start and "judging by this machine's files" in problem.message


def test_token_folders_need_one_metadata_file_between_them_and_one_width(bench):
    entry = bench.tokens()
    bare, wide = bench.tokens("bare", None)["dataset_folder"], bench.tokens("wide", "gpt2|4")["dataset_folder"]
    assert bench.stack(entry | {"dataset_folder": [bare, entry["dataset_folder"]]}).problems == []
    assert bench.stack(entry | {"dataset_folder": [bare, "/only/on/the/nodes"]}).problems == []
    assert "4 bytes per token" in bench.plan(entry | {"dataset_folder": [entry["dataset_folder"], wide]}).blocker


def test_a_token_folder_that_would_run_out_gets_a_warning(bench):
    assert bench.stack(bench.tokens()).problems == []
    (problem,) = bench.stack(bench.tokens("short", sequences=15)).problems
    assert not problem.blocks_start and "holds 15 sequences, and the run reads 16" in problem.message


def test_keys_change_a_file_only_where_they_are_given(bench):
    before = leaves(bench.written(bench.file()))
    after = leaves(bench.written(bench.file() | {"micro_batch": 2, "parallel": {"dp": 2}, "model": {"layers": 4}}))
    changed = {path[-1]: value for path, value in after.items() if before.get(path) != value}
    assert changed == {"micro_batch_size": 2, "dp": 2, "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys"),
        ("a: [", "not valid YAML"),
        (b"a: \xff", "not valid YAML"),
        ("a: &a [*a]", "line 1: no anchor of that name is complete here"),
        ("a: .inf", "cannot be sent"),
        (OWN.replace("dp: 8, ", ""), "`parallelism.dp` is missing"),
        (OWN.replace("tp: 2", "tp: two"), '`parallelism.tp` is "two"'),
        (OWN.replace("1e-4", "'1e-4'"), "without quotes"),
        (OWN.replace("tp: 2", "tp: '2'"), "a whole number of 1 or more, without quotes"),
        (OWN.replace("std: 0.02", "std: '2e-2'"), "`model.init_method.std` is '2e-2'"),
        (OWN.replace("load_optimizer: false", "load_optimizer: 'no'"), "true or false, without quotes"),
        (OWN.replace("tp: 2", "tp: 2, tp: 4"), "line 3: the key `tp` is there twice"),
        (OWN.replace("std: 0.02", "std: !!python/float 1"), "a tag (`!`) is not understood"),
        (OWN.replace("pp: 1", "pp: 1, tp_mode: reduce_scatter").replace("128", "127"), "divide sequence_length 127"),
        (OWN.replace("name: b", "name: a"), "Give each stage one of its own"),
        (OWN.replace("step: 1,", "step: 2,"), "starts at step 1"),
        (OWN.replace("data_stages:", "data:"), "nanotron 0.4"),
        (OWN.replace("dataset: null", "dataset: {dataset_folder: a, vocab_size: 9}"), "is 9, but the model's is 32000"),
        (OWN.replace("dataset: null", "dataset: {dataset_folder: [a], dataset_weights: [1, 2]}"), "one for each"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_explained(bench, text, message):
    known_keys_only = text.replace(NOTES, "") if isinstance(text, str) else text
    (problem,) = set(map(str, bench.stack(bench.file(known_keys_only)).problems))
    assert problem.startswith('runs.a.nanotron.config = "own.yaml": ') and message in problem


def test_a_frozen_run_outlives_its_file(bench):
    plan = bench.plan({"config": "gone.yaml"}, frozen=True)
    assert "there is no file" in plan.run_files.error
    assert manifest(plan, variables={}, code={})["entry"]["kind"] == "nanotron"


def test_a_run_s_own_checkpoint_wins_over_the_one_that_it_started_from(bench):
    entry, saved = bench.file(), bench.output / "saved"
    assert bench.written(entry)["checkpoints"]["resume_checkpoint_path"] == "/base"
    (saved / "10").mkdir(parents=True)
    (saved / "latest.txt").write_text("10")
    resumed = bench.written(entry)["checkpoints"]
    assert (resumed["resume_checkpoint_path"], resumed["load_optimizer"]) == (str(saved), True)
    (saved / "10").rmdir()
    with pytest.raises(Failure, match="which is no checkpoint"):
        bench.written(entry)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
KEYS = st.text(max_size=20) | st.sampled_from(["no", "Null", "<<", "1e3"])


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=10))
def test_pyyaml_reads_back_what_the_node_writes(value):
    document = {"value": value, "floats": [1e-8, 1e22, -1e-5, 3.0]}
    assert repr(yaml.safe_load(yaml_text(document))) == repr(document)


@pytest.mark.parametrize("name", ["nanotron", "accelerate"])
def test_the_example_stacks_plan_cleanly(name):
    project = Project.find(ROOT)
    config, pitfalls = project.read(name)
    stack = plan_stack(config, Planner(Scope(project.name, name, project.root)), parse_target)
    assert pitfalls + stack.problems == []
    assert [(run.spec.node_count, run.spec.node_gpus) for run in stack.runs.values()] == [(2, 8)]


@pytest.mark.parametrize("overrides", [{"parallelism": {"pp_engine": "1F1B"}}, {"model": {"dtype": "flaot32"}}])
def test_a_word_that_nanotron_does_not_know_is_refused(bench, overrides):
    (problem,) = bench.stack({"model": "1b", "overrides": overrides}).problems
    assert not problem.warning and "Choose one of" in str(problem)


def test_two_runs_do_not_start_with_one_checkpoint_folder_and_an_absent_token_folder_is_named(tmp_path):
    entry = {"model": "tiny", "checkpoint_path": "/saved", "dataset_folder": str(tmp_path / "absent"), "tokenizer": "t"}
    run = {"workdir": str(tmp_path), "nanotron": entry}
    stack = plan(
        tmp_path,
        {"target": {"kind": "local", "emulate_gpus": 8}, "runs": {"a": run, "b": run, "c": run | {"after": "a"}}},
    )
    assert [bool(stack.runs[name].blocker) for name in "abc"] == [False, True, False]
    assert any("absent cannot be read" in str(problem) for problem in stack.problems)
