import pytest

from trainstack.common.names import Scope
from trainstack.planning.manifest import manifest
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.targets import parse_target


def plan(folder, runs, target=None):
    return plan_stack({"target": target, "runs": runs}, Planner(Scope("p", "s", folder)), parse_target)


def test_the_default_has_torchrun_s_fingerprint_and_no_agent(tmp_path):
    default, real = (plan(tmp_path, {"a": {"module": "m", "launcher": name}}).runs["a"] for name in (None, "torchrun"))
    assert default.fingerprint == real.fingerprint
    assert [manifest(run, variables={}, code={}).get("without_agent") for run in (default, real)] == [True, None]


@pytest.mark.parametrize(
    ("keys", "refused"),
    [
        ({"command": ["torchrun", "--standalone", "t.py"]}, "torchrun"),
        ({"command": ["/opt/env/bin/accelerate", "launch", "t.py"], "launcher": "direct"}, "accelerate launch"),
        ({"command": ["uv", "run", "deepspeed", "t.py"]}, "deepspeed"),
        ({"command": ["python3"], "args": ["-m", "torch.distributed.run", "t.py"]}, "torch.distributed.run"),
        ({"command": ["bash", "-lc", "cd a && A=1 torchrun t.py"]}, "torchrun"),
        ({"command": ["sh", "-c", "exec torchrun t.py"]}, "torchrun"),
        ({"module": "torch.distributed.launch", "launcher": None}, "torch.distributed.launch"),
        ({"command": ["torchrun", "t.py"], "launcher": None}, None),
        ({"command": ["torchrun", "t.py"], "processes_per_node": 1}, None),
        ({"command": ["python", "t.py", "--strategy", "deepspeed", "-c", "deepspeed", "a; torchrun b"]}, None),
        ({"module": "train", "args": ["torchrun"]}, None),
    ],
)
def test_a_launcher_inside_a_launcher_does_not_start(tmp_path, keys, refused):
    stack = plan(tmp_path, {"a": {"launcher": "torchrun", "processes_per_node": 2} | keys})
    assert all(problem.warning for problem in stack.problems)
    blocker = stack.runs["a"].blocker
    assert f"`{refused}` starts ranks itself" in blocker if refused else blocker is None


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ("set -e\nOMP_NUM_THREADS=1 torchrun \\\n  t.py", True),
        ("# Once; torchrun t.py\npython t.py", False),
        ('[ "$LOCAL_RANK" ] || exec torchrun --no-python "$0"', False),
    ],
)
@pytest.mark.parametrize("command", [["./run.sh"], ["bash", "run.sh"]])
def test_a_shell_script_in_the_code_is_read_for_a_launcher(tmp_path, command, text, is_refused):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "run.sh").write_text(text)
    run = {"code": "src", "command": command, "launcher": "torchrun", "processes_per_node": 2}
    assert bool(plan(tmp_path, {"a": run}).runs["a"].blocker) == is_refused


def pinned(devices, **keys):
    return {"command": ["true"], "env": {"CUDA_VISIBLE_DEVICES": devices}, **keys}


@pytest.mark.parametrize(
    ("runs", "warned"),
    [
        ({"a": pinned("0"), "b": pinned("1, 0")}, ["b"]),
        ({"a": pinned("0", args=["${{ x }}"], sweep={"x": [1, 2, 3]})}, ["a"]),
        ({"a": pinned("0"), "b": pinned("0", after="a"), "c": pinned("0", after="a")}, ["c"]),
        ({"a": pinned("0"), "b": pinned("1", after="a"), "c": pinned("0", after="b")}, []),
        ({"a": pinned("0"), "b": pinned("1"), "c": pinned("0", suspend=True)}, []),
        ({"a": pinned(""), "b": pinned(""), "c": pinned("-1"), "d": pinned("-1")}, []),
    ],
)
def test_local_runs_that_may_share_a_pinned_gpu_get_a_warning(tmp_path, runs, warned):
    problems = plan(tmp_path, runs).problems
    assert [problem.path[1] for problem in problems] == warned
    assert all(problem.warning and "names GPU 0 too" in problem.message for problem in problems)


def test_a_cluster_numbers_each_job_s_gpus_from_zero(tmp_path):
    assert not plan(tmp_path, {"a": pinned("0"), "b": pinned("0")}, {"kind": "slurm", "root": "/runs"}).problems
