import os
import re
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
import yaml

from benchmarks import memory as benchmark
from trainstack import RunSpec, SpecError, estimate_memory
from trainstack.archives.run_files import RunFiles
from trainstack.common.errors import TrainstackError
from trainstack.common.names import Scope
from trainstack.planning.memory.check import type_gib
from trainstack.planning.memory.footprint import FITTED
from trainstack.planning.nanotron.config import nanotron_config
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.targets import parse_target

ROOT = Path(__file__).parents[2]
RUNS = Path(os.environ.get("TEST_DATA", os.devnull)) / "ultrascale_playbook_runs.csv"
LLAMA = {"workload": "llama", "model": "7b", "sequence_length": 2048, "dtype": "bfloat16"}
TOO_LARGE = {"nanotron": {"model": "7b"}, "gpus": 8}


def stack(run, queue=None):
    config = {"target": {"kind": "slurm", "root": "/runs"}, "runs": {"a": {"workdir": "/work", **run}}}
    if queue:
        config["queues"], config["runs"]["a"]["queue"] = {"q": queue}, "q"
    return plan_stack(config, Planner(Scope("p", "s", ROOT)), parse_target)


def problems(run, queue=None):
    return [each for each in stack(run, queue).problems if "run out of memory" in each.message]


def expected(**keys):
    return estimate_memory(RunSpec(**keys)).expected_gib


@pytest.fixture(scope="module")
def measurements():
    if not RUNS.is_file():
        pytest.skip("the measured runs are not in TEST_DATA")
    return benchmark.read(RUNS)


MISSED = pytest.mark.xfail(strict=True, reason="the smallest size misses the target: see docs/memory.md")


@pytest.mark.parametrize("model", [pytest.param("1.34B", marks=MISSED), "8.86B", "80.0B", "Each in turn"])
def test_the_target_holds_for_a_size_left_out_of_the_fit(measurements, model):
    score = benchmark.left_out(measurements)[model]
    assert score.median_error <= 0.08
    assert score.inside >= 0.9


def test_the_constants_are_the_fitted_ones(measurements):
    assert benchmark.fit(measurements) == pytest.approx(FITTED, abs=0.011)


def test_a_bare_run_has_a_frozen_range_of_a_quarter_either_way():
    found = estimate_memory(RunSpec(nanotron={"model": "1b"}))
    assert 0.75 * found.expected_gib <= found.low_gib < found.expected_gib < found.high_gib <= 1.25 * found.expected_gib
    with pytest.raises(FrozenInstanceError):
        found.low_gib = 0


def test_a_config_file_gives_what_its_preset_does(tmp_path):
    preset = RunSpec(nanotron={"model": "3b", "parallel": {"dp": 2, "tp": 2, "pp": 2}})
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(nanotron_config(preset, RunFiles())))
    assert estimate_memory(RunSpec(nanotron={"config": "own.yaml"}), root=tmp_path) == estimate_memory(preset)


@pytest.mark.parametrize(("text", "cause"), [(None, "there is no file"), ("model: {}", "is missing")])
def test_a_bad_config_file_is_an_error(tmp_path, text, cause):
    if text:
        (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(SpecError, match=cause):
        estimate_memory(RunSpec(nanotron={"config": "own.yaml"}), root=tmp_path)


@pytest.mark.parametrize("entry", [{"script": "a.py"}, {"trainer": "mlp"}])
def test_other_entries_are_an_error(entry):
    with pytest.raises(TrainstackError, match="cannot be estimated"):
        expected(**entry)


@pytest.mark.parametrize(
    "change", [{"micro_batch": 1}, {"recompute": True}, {"parallel": {"zero": 1}}, {"parallel": {"tp": 4}}]
)
@pytest.mark.parametrize(("key", "entry"), [("nanotron", {"model": "7b"}), ("trainer", LLAMA)])
def test_each_saving_saves(key, entry, change):
    assert expected(gpus=8, **{key: entry | change}) < expected(gpus=8, **{key: entry})


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": {"dtype": "float32"}},
        {"parallelism": {"pp_engine": "afab"}},
        {"parallelism": {"tp_mode": "ALL_REDUCE"}},
    ],
)
def test_overrides_count(overrides):
    entry = {"model": "7b", "parallel": {"tp": 2, "pp": 2}}
    assert expected(nanotron=entry | {"overrides": overrides}) > expected(nanotron=entry)


def test_the_built_in_llama_holds_16_bytes_a_parameter():
    assert expected(trainer={"workload": "llama", "model": "7b", "micro_batch": 1}) == pytest.approx(104.5, abs=0.5)


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("h100", 80),
        ("NVIDIA-A100-SXM4-40GB", 40),
        ("a100_40g", 40),
        ("A10G", 24),
        ("A100-40GB-MIG-1g.5gb", 5),
        ("X1", None),
    ],
)
def test_a_type_gives_its_memory(name, gib):
    assert type_gib(name) == gib


def test_the_low_estimate_refuses_and_the_high_one_warns():
    needed = expected(**TOO_LARGE)
    for share, warnings in {0.7: [False], 0.8: [True], 1.2: [True], 1.3: []}.items():
        assert [each.warning for each in problems(TOO_LARGE | {"gpu_memory": f"{share * needed:.1f}Gi"})] == warnings


@pytest.mark.parametrize("keys", [{"memory_check": False}, {"frozen": True}])
def test_the_refusal_can_become_a_warning(keys):
    assert [each.warning for each in problems(TOO_LARGE | {"gpu_type": "H100"} | keys)] == [True]


@pytest.mark.parametrize("keys", [{}, {"gpu_type": "A100"}])
def test_the_queue_gives_the_type(keys):
    assert "has 40 GiB" in problems(TOO_LARGE | keys, {"gpus": 8, "gpu_type": "A100-40GB"})[0].message


@pytest.mark.parametrize(
    "run",
    [
        TOO_LARGE,
        TOO_LARGE | {"gpu_type": "X1"},
        {"trainer": LLAMA, "gpu_memory": "1Gi"},
        {"trainer": LLAMA | {"device": "cpu"}, "gpus": 1, "gpu_memory": "1Gi"},
    ],
)
def test_unknown_gpus_and_cpus_are_not_checked(run):
    assert problems(run) == []


def test_the_keys_change_neither_identity_nor_scheduling():
    plain, keyed = (stack(TOO_LARGE | keys).runs["a"] for keys in ({}, {"gpu_memory": "1Ti", "memory_check": False}))
    assert (plain.fingerprint, plain.scheduling()) == (keyed.fingerprint, keyed.scheduling())


@pytest.mark.parametrize("model", ["3b", "7b", "30b", "70b"])
@pytest.mark.parametrize(("key", "entry"), [("nanotron", {"accumulation": 32}), ("trainer", LLAMA)])
def test_the_advice_plans_without_a_problem(key, entry, model):
    run = {key: entry | {"model": model}, "gpus": 8, "gpus_per_node": 8, "gpu_type": "H100"}
    advice = re.search(r"It would fit (?:on (\d+) GPUs )?with (.*), at", problems(run)[0].message)
    run["gpus"] = int(advice[1] or 8)
    for path, value in re.findall(r"`([\w.]+): (\w+)`", advice[2]):
        *sections, name = path.split(".")
        place = run[key]
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = yaml.safe_load(value)
    assert [str(each) for each in stack(run).problems] == []


def test_the_mildest_change_comes_first():
    run = {"nanotron": {"model": "1b", "micro_batch": 8}, "gpus": 8, "gpu_type": "H100"}
    assert "with `micro_batch: 4` and `accumulation: 16`, at" in problems(run)[0].message


def test_a_run_that_nothing_helps_is_told_so():
    assert "Choose larger GPUs" in problems(TOO_LARGE | {"gpu_memory": "100Mi"})[0].message


def test_grouped_queries_in_float32_need_no_more_than_ungrouped_ones():
    def llama(**shape):
        return {"workload": "llama", "model": {"size": "1b", **shape}, "sequence_length": 8192, "micro_batch": 1}

    assert expected(trainer=llama(kv_heads=4)) < expected(trainer=llama())
    assert problems({"trainer": llama(kv_heads=4), "gpus": 1, "gpu_type": "H100"}) == []
