import pytest

from trainstack.common.names import Scope
from trainstack.planning.manifest import manifest
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.targets import parse_target

RUN = {"module": "train", "launcher": "accelerate", "accelerate": {"config_file": "own.yaml"}}


def plan(folder, text, defaults=None, **keys):
    (folder / "own.yaml").write_text(text)
    config = {"target": {"kind": "slurm", "root": "/runs"}, "defaults": defaults, "runs": {"a": RUN | keys}}
    return plan_stack(config, Planner(Scope("p", "s", folder)), parse_target)


def test_the_file_s_values_travel_and_are_in_the_fingerprint(tmp_path):
    first = plan(tmp_path, "distributed_type: NO\ndebug: true").runs["a"]
    assert manifest(first, variables={}, code={})["accelerate"]["config"]["debug"] is True
    assert plan(tmp_path, "debug: true # a\ndistributed_type: NO").runs["a"].fingerprint == first.fingerprint
    assert plan(tmp_path, "distributed_type: NO\ndebug: false").runs["a"].fingerprint != first.fingerprint
    precise = [plan(tmp_path, "", accelerate={"mixed_precision": kind}).runs["a"] for kind in ("bf16", False)]
    assert precise[0].fingerprint != precise[1].fingerprint


def test_default_options_leave_another_launcher_alone(tmp_path):
    defaults = {"launcher": "accelerate", "accelerate": {"mixed_precision": "bf16"}}
    runs = {"a": {"module": "a"}, "b": {"module": "b", "launcher": "direct"}}
    stack = plan_stack({"defaults": defaults, "runs": runs}, Planner(Scope("p", "s", tmp_path)), parse_target)
    assert not stack.problems
    assert [run.spec.accelerate.mixed_precision for run in stack.runs.values()] == ["bf16", None]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("debug: true", {"launcher": "torchrun"}, "need `launcher: accelerate`"),
        ("debug: true", {"module": None, "trainer": "mlp"}, "does not read these options"),
        ("", {"accelerate": {"config_file": "gone.yaml"}}, "there is no file"),
        ("", {"accelerate": {"mixed_precision": "bf17"}}, "Did you mean `bf16`?"),
        ("distributed_type: XLA", {}, "XLA cannot be started here"),
        ("distributed_type: FSDP", {}, "FSDP needs GPUs"),
        ("compute_environment: AMAZON_SAGEMAKER", {}, "submits a job of its own"),
    ],
)
def test_each_mistake_gets_one_message(tmp_path, text, keys, message):
    (problem,) = plan(tmp_path, text, **keys).problems
    assert message in str(problem)


DEEPSPEED = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: zero.json}"


def test_a_deepspeed_config_outside_the_snapshot_travels_and_is_in_the_fingerprint(tmp_path):
    (problem,) = plan(tmp_path, DEEPSPEED, gpus=1).problems
    assert problem.blocks_start and f"is not at {tmp_path / 'zero.json'}" in problem.message
    runs = []
    for text in ('{"stage": 2}', '{"stage": 3}'):
        (tmp_path / "zero.json").write_text(text)
        runs.append(plan(tmp_path, DEEPSPEED, gpus=1).runs["a"])
    assert manifest(runs[0], variables={}, code={})["accelerate"]["deepspeed_config"] == {"stage": 2}
    assert runs[0].fingerprint != runs[1].fingerprint
    assert runs[0].run_files.under_older_rules() == runs[1].run_files.under_older_rules() is not None
    assert plan(tmp_path, DEEPSPEED, gpus=1, code=".").runs["a"].run_files.under_older_rules() is None
    (tmp_path / "zero.json").write_text("{")
    assert "cannot be read as JSON" in plan(tmp_path, DEEPSPEED, gpus=1).problems[0].message


def test_a_mesh_of_another_size_than_the_run_does_not_start(tmp_path):
    sizes = "{parallelism_config_dp_shard_size: 4, parallelism_config_tp_size: 2}"
    text = f"distributed_type: FSDP\nparallelism_config: {sizes}"
    (problem,) = plan(tmp_path, text, gpus=1).problems
    assert problem.blocks_start and "needs 8 ranks (dp_shard 4 x tp 2), and the run has 1" in problem.message
    assert not plan(tmp_path, text, nodes=2, gpus_per_node=4).problems
