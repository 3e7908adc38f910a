import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.stacks import errors, plan, plan_run
from trainstack import RunSpec, StorageSpec
from trainstack.archives.run_files import RunFiles
from trainstack.common.names import Scope, folder_name
from trainstack.planning.identity import fingerprint
from trainstack.planning.manifest import manifest
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.runs.status import State, Status
from trainstack.targets import parse_target
from trainstack_trainer.node.gpu_types import same_gpu_type

SCOPE = Scope("vision", "baseline", Path("/nowhere"))
BASE = {"module": "train", "args": ["--lr", "0.1"], "gpus": 2, "secrets": {"TOKEN": "a"}}


def identity(**keys):
    return fingerprint(RunSpec(**BASE | keys), RunFiles(), {}, {})


def test_released_names_and_fingerprints_never_change():
    """If one of these changes, users' finished runs are trained again."""
    assert identity() == "6a467a8a597b1815098889c8ce6e5944"
    assert (
        fingerprint(RunSpec(trainer={"workload": "llama", "steps": 200}), RunFiles(), {}, {})
        == "e660fcca02c3ba5128a5ca9272ef161f"
    )
    assert SCOPE.name(None, "Big Run") == "baseline-big-run-e818f302"
    assert SCOPE.folder("ada", "Big Run", identity()) == "ada/vision/baseline/big-run+fbd8c851-6a467a8a597b"


@pytest.mark.parametrize(
    "keys",
    [
        {"args": ["--lr", "0.2"]},
        {"env": {"A": "b"}},
        {"image": "a:1"},
        {"gpus": 4},
        {"nodes": 2},
        {"attempt": 2},
        {"launcher": "direct"},
        {"packages": ["a"]},
        {"secrets": {"OTHER": "a"}},
    ],
)
def test_what_a_run_computes_is_in_its_fingerprint(keys):
    assert identity(**keys) != identity()


def test_scheduling_secret_values_and_spelling_are_not():
    scheduling = {"queue": "q", "priority": 1, "time_limit": "1h", "retries": 2, "wait": "running", "suspend": True}
    spelling = {"args": "--lr 0.1", "gpus": None, "nodes": 1, "gpusPerNode": 2, "launcher": "torchrun", "attempt": 1}
    assert identity(**scheduling, **spelling, secrets={"TOKEN": "b"}, memory_per_node="1Gi") == identity()


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_text_gives_a_valid_name_of_its_own(first, second):
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,33}[a-z0-9]", SCOPE.name(None, first))
    assert re.fullmatch(r"[a-z0-9][a-z0-9._+-]{0,63}", folder_name(first))
    assert (SCOPE.name(None, first) == SCOPE.name(None, second)) == (first == second)
    assert (folder_name(first) == folder_name(second)) == (first == second)


def test_gpu_types_match_by_whole_words():
    assert same_gpu_type("h100", "NVIDIA H100 80GB HBM3") and same_gpu_type("A100-80GB", "NVIDIA A100-SXM4-80GB")
    assert not same_gpu_type("A10", "NVIDIA A100")


@pytest.mark.parametrize(
    ("config", "run", "message"),
    [
        ({}, {"gpus": 99}, "it needs 99 GPUs, and this machine has"),
        ({"target": {"emulate_gpus": 2}}, {"gpus": 3}, "`target.emulate_gpus` is 2"),
        ({"target": "locl"}, {}, "Did you mean `local`?"),
        ({"queues": {"q": {"cpus": 2}}}, {"queue": "q", "nodes": 3}, "3 CPUs on 3 nodes"),
        ({"queues": {"q": {"memory": "1Gi"}}}, {"queue": "q", "memory_per_node": "2Gi"}, "holds 1Gi"),
        ({"queues": {"q": {"existing": "gone"}}}, {"queue": "q"}, "this machine has no such queue"),
        ({"queues": {"research": {}}}, {"queue": "reserch"}, "Did you mean `research`?"),
        ({"storage": {"d": {"kind": "vepfs", "id": "a", "mount": "/absent"}}}, {}, "cannot mount vepfs"),
        ({"storage": {"d": {"kind": "host", "path": "absent"}}}, {"mounts": "d"}, "there is no folder"),
        ({"defaults": {"retries": "many"}}, {}, 'defaults.retries = "many"'),
        ({}, {"workdir": "absent"}, "there is no folder"),
        ({}, {"python": "python3.99"}, "no such program"),
        ({}, {"module": None, "trainer": {"workload": "llama", "data": "absent.txt"}}, "trainer.data"),
        ({}, {"output": "/dev/null/out"}, "nothing can be written"),
        ({"runs": ["a"]}, {}, "without dashes"),
        ({"runs": {name: {"module": "a", "output": "out"} for name in "ab"}}, {}, "writes there too"),
    ],
)
def test_a_stack_that_cannot_run_says_why(tmp_path, config, run, message):
    stack = plan_stack(
        {"runs": {"a": {"module": "train", **run}}, **config}, Planner(Scope("p", "s", tmp_path)), parse_target
    )
    (problem,) = stack.problems
    assert message in str(problem)


def test_data_and_interpreter_are_found_from_the_project(tmp_path):
    (tmp_path / "corpus.txt").touch()
    (tmp_path / "python").touch()
    run = {"trainer": {"workload": "llama", "data": "corpus.txt"}, "python": "./python"}
    stack = plan_stack({"runs": {"a": run}}, Planner(Scope("p", "s", tmp_path)), parse_target)
    sent = manifest(stack.runs["a"], variables={}, code={})
    assert (sent["python"], sent["entry"]["options"]["data"]) == (f"{tmp_path}/python", [f"{tmp_path}/corpus.txt"])


def test_other_files_behind_a_storage_in_an_argument_make_a_new_run():
    def with_data(path, *args):
        run = RunSpec(module="train", mounts="data", args=args)
        return fingerprint(run, RunFiles(), {"data": StorageSpec(kind="host", path=path)}, {})

    assert with_data("a", "${{ storage.data }}") != with_data("b", "${{ storage.data }}")
    assert with_data("a") == with_data("b")


def test_only_numbers_among_the_metrics_enter_the_state():
    written = {"loss": "nan", "by_class": {"a": [1, 2.5]}, "config": {"token": "hunter2"}, "checkpoint": "/a"}
    dumped = Status(State.RUNNING, metrics=written).dump()
    assert (dumped["metrics"], dumped["checkpoint"]) == ({"loss": "nan", "by_class": {"a": [1, 2.5]}}, "/a")


def test_a_functions_file_is_found_as_a_script_is(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "sample-job.py").write_text("def train(): pass")
    for keys, path in [({}, "sample-job.py"), ({"code": "."}, "jobs/sample-job.py")]:
        run = plan_run(tmp_path, "local", {"function": "jobs/sample-job.py:train", **keys})[1]
        entry = manifest(run, variables={}, code={})["entry"]
        assert (entry["name"], entry["path"]) == ("train", path) and path in run.run_files.code.files
    (error,) = errors(plan(tmp_path, {"runs": {"a": {"function": "sample_job.py:train", "code": "jobs"}}}))
    assert error.startswith("runs.a.function") and "Did you mean `sample-job.py`?" in error


def test_a_llama_on_gpus_is_warned_of_float32_until_it_names_a_type_which_keeps_the_run(tmp_path):
    def planned(target="slurm", gpus=1, **trainer):
        run = {"trainer": {"workload": "llama", **trainer}, "gpus": gpus}
        stack = plan(tmp_path, {"target": target, "runs": {"a": run}})
        found = [each for each in stack.problems if each.path[-1:] == ("dtype",)]
        return [each.warning and not each.blocks_start for each in found], stack.runs["a"].fingerprint

    warnings, fingerprint = planned()
    assert warnings == [True] and planned(dtype="float32") == ([], fingerprint)
    for quiet in ({"dtype": "bfloat16"}, {"device": "cpu"}, {"gpus": 0}, {"workload": "mlp"}):
        assert planned(**quiet)[0] == []
    assert planned({"kind": "local", "emulate_gpus": 1})[0] == []
