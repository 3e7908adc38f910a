"""What frameworks find in the environment under each launcher."""

import pytest

DUMP = "json.dump(dict(os.environ), open('seen-' + os.environ.get('LOCAL_RANK', '0'), 'w'))"
STEP = {"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_JOB_NAME": "ours"}


def seen(run, inherited=None, local_rank=0, **keys):
    assert run.script(DUMP, nodes=2, **keys).finish(node=1, env=inherited) == 0, run.log(1)
    return run.read(f"seen-{local_rank}")


@pytest.mark.parametrize("launcher", ["direct", "none"])
def test_a_worker_knows_its_node_and_the_master(run, launcher):
    found = seen(run, {"NODE_RANK": "7"}, launcher=launcher)
    expected = {"NODE_RANK": "1", "GROUP_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(run.port)}
    assert expected.items() <= found.items()
    assert ("LOCAL_RANK" in found, "RANK" in found) == (launcher == "direct",) * 2
    assert "SLURM_PROCID" not in found


def test_the_user_s_own_values_stay(run):
    run.set(setup=["export NODE_RANK=9"], peer_timeout_seconds=0.2)  # The other node is not started.
    found = seen(run, STEP, env={"MASTER_PORT": "1234", "SLURM_PROCID": "5"})
    assert (found["MASTER_PORT"], found["SLURM_PROCID"], found["NODE_RANK"]) == ("1234", "5", "9")


@pytest.mark.parametrize(
    ("launcher", "processes", "local_rank", "expected"),
    [
        ("direct", 3, 2, ["5", "2", "6", "3", "ours"]),
        ("none", 1, 0, ["1", "0", "2", "1", "ours"]),
        ("none", 3, 0, ["1", "0", "2", "1", "interactive"]),
    ],
)
def test_slurm_s_variables_describe_the_workers(run, launcher, processes, local_rank, expected):
    found = seen(run, STEP, local_rank, launcher=launcher, processes_per_node=processes)
    names = ("PROCID", "LOCALID", "NTASKS", "NTASKS_PER_NODE", "JOB_NAME")
    assert [found[f"SLURM_{name}"] for name in names] == expected


@pytest.mark.parametrize(("gpus", "visible", "expected"), [(0, "", "true"), (0, "0", None), (1, "", None)])
def test_accelerate_is_told_of_a_run_on_cpus(run, gpus, visible, expected):
    found = seen(run, {"CUDA_VISIBLE_DEVICES": visible}, launcher="direct", gpus_per_node=gpus)
    assert found.get("ACCELERATE_USE_CPU") == expected
