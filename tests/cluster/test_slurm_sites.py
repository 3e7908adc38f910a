"""What real sites have, on the real Slurm: limits, preemption, odd nodes, a second cluster and outages."""

import os
from pathlib import Path

import pytest

from tests.cluster.test_slurm import RANKS
from tests.harness.slurm_bed import slurm, spy_on
from tests.harness.waiting import eventually

pytestmark = pytest.mark.targets("slurm")

SHOW_STEP = 'echo "$SLURM_CPUS_PER_TASK CPUs"; scontrol show step "$SLURM_JOB_ID.0"; scontrol show job "$SLURM_JOB_ID"'
SLOW_SAVE = """
import os, pathlib, signal, sys, time
shared, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]
def save(*_):
    time.sleep(12 if rank == "0" else 0)  # Longer than the cluster's KillWait.
    (shared / f"saved-{rank}").touch()
    sys.exit()
signal.signal(signal.SIGTERM, save)
(shared / f"ready-{rank}").touch()
time.sleep(600)
"""


def test_a_time_limit_above_the_partitions_is_refused_unless_the_qos_lifts_it(project):
    project.write({"a": project.probe("a", time_limit="4d")})
    assert "needs 4d and could never start: partition gpu allows 1d" in project.preview(ok=False)
    assert "never start" not in project.command("env", "SBATCH_QOS=long", "pulumi", "preview", "--stack", "test")
    runs = {"a": {"qos": "long"}, "b": {"partition": "gpu,odd"}}
    project.write({name: project.probe(name, time_limit="4d", slurm=options) for name, options in runs.items()})
    assert "never start" not in project.up()
    project.await_starts(None, 2)


def test_only_the_limits_that_apply_to_the_partition_count(project):
    name = f"p{project.bed.owner}"
    for change in (
        f"add account {name}",
        f"add user root Account={name} Partition=spare MaxTRES=gres/gpu=0",
        f"add user root Account={name} Partition=gpu",
    ):
        slurm("sacctmgr", "--immediate", *change.split())
    project.write({"a": project.probe("a", gpus=2, slurm={"account": name})})
    assert "only one CPU for each process" in project.preview()
    project.write({"a": project.probe("a", gpus=2, slurm={"account": name, "partition": "spare"})})
    assert f"account {name} allows 0" in project.preview(ok=False)


def test_a_run_that_is_preempted_with_a_grace_time_saves_and_is_requeued(project):
    project.write({"a": project.probe("a", slurm={"partition": "scavenge", "exclusive": True}, wait="completed")})
    up = project.start_up()
    project.await_starts("a")
    (job,) = project.bed.jobs()
    slurm("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert project.await_starts("a", 2)[1]["resumed"] and project.bed.jobs() == [job]
    assert [event["event"] for event in project.events()] == ["started", "stopped", "started"]
    project.finish("a")
    assert up.wait() == 0, project.up_log.read_text()


def test_past_a_limit_on_submitted_jobs_the_next_up_goes_on(project):
    project.write({name: project.probe(name, slurm={"qos": "two"}) for name in "abc"})
    assert "Slurm allows 2 jobs to wait or run (MaxSubmitJobs of QOS two)" in project.preview()
    assert "you have as many jobs as it allows (QOSMaxSubmitJobPerUserLimit)" in project.up()
    for name in "abc":
        project.finish(name)
    eventually(lambda: not project.bed.jobs(), "the first jobs to end")
    project.up()
    assert sorted(start["name"] for start in project.await_starts(None, 3)) == ["a", "b", "c"]


def test_a_first_node_whose_name_does_not_resolve(project):
    (project.path / "src" / "ranks.py").write_text(RANKS)
    run = {"code": "src", "script": "ranks.py", "args": ["torchrun"], "nodes": 2, "slurm": {"partition": "odd"}}
    project.write({"a": run | {"wait": "completed", "time_limit": "4m"}})
    project.up()
    assert "rank 0 on node0 sums 3.0" in project.trainstack("logs", "a")


@pytest.mark.core
def test_the_training_gets_the_cpus_that_the_job_holds_and_the_controller_is_seldom_asked(project, tmp_path):
    odd = {"partition": "odd", "nodelist": "node0"}
    cases = {"exclusive": odd | {"exclusive": True}, "default": odd, "each": {"directives": {"cpus-per-gpu": 5}}}
    cases["no-default"] = {}
    run = {"command": ["sh", "-c", SHOW_STEP], "launcher": "none", "gpus": 2, "wait": "completed"}
    project.write({name: run | {"slurm": options} for name, options in cases.items()})
    spy_on(project, "squeue", f'echo >>{tmp_path}/calls; exec "$real" "$@"')
    project.up()
    assert len((tmp_path / "calls").read_text()) <= 8
    logs = {name: project.trainstack("logs", name) for name in cases}
    for name, cpus in {"exclusive": 64, "default": 12, "each": 10, "no-default": 2}.items():
        assert f"\n{cpus} CPUs" in logs[name] and f"Nodes=1 CPUs={cpus} Tasks=1" in logs[name]
    assert "MinMemoryNode=0" in logs["exclusive"]


def test_a_script_that_clears_its_output_folder_gets_its_retries_and_no_more(project):
    tries = project.bed.shared / "tries"
    command = ["sh", "-c", 'echo >>"$1"; rm -rf "$TRAINSTACK_OUTPUT"; exit 3', "sh", str(tries)]
    project.write({"a": {"code": "src", "command": command, "retries": 1, "wait": "completed"}})
    assert "exited with code 3" in project.up(ok=False)
    assert tries.read_text() == "\n\n"


def test_a_run_that_we_stop_has_its_whole_grace_to_save_on_every_node(project):
    (project.path / "src" / "slow.py").write_text(SLOW_SAVE)
    shared = project.bed.shared
    project.write({"a": {"code": "src", "script": "slow.py", "args": [str(shared)], "launcher": "direct", "nodes": 2}})
    project.up()
    eventually(lambda: len(list(shared.glob("ready-*"))) == 2, "both ranks to start")
    (job,) = project.bed.jobs()
    project.destroy()
    assert sorted(path.name for path in shared.glob("saved-*")) == ["saved-0", "saved-1"]
    eventually(
        lambda: "CANCELLED" in slurm("sacct", "-nX", "--format=State", "--jobs", job), "it to count as cancelled"
    )


def test_jobs_go_to_the_cluster_that_the_environment_or_the_stack_names(project):
    def jobs():
        return [line for line in slurm("squeue", "-M", "other", "-h", "-o", "%k").splitlines() if "lab-7" in line]

    project.environment["SLURM_CLUSTERS"] = "other"
    runs = {"a": project.probe("a"), "near": project.probe("near", slurm={"cluster": "test"})}
    project.write(runs, target={"comment": "lab-7"})
    project.up()
    project.await_starts(None, 2)
    assert len(jobs()) == 1 and len(project.bed.jobs()) == 1

    del project.environment["SLURM_CLUSTERS"]
    assert [run["state"] for run in project.status().values()] == ["running", "running"]
    project.write(
        runs | {"b": project.probe("b", time_limit="3h", slurm={"cluster": "other"})}, target={"comment": "lab-7"}
    )
    assert "partition far allows 2h" in project.preview(ok=False)
    project.destroy()
    assert jobs() == project.bed.objects() == [] and len(project.starts(None)) == 2


@pytest.mark.alone
def test_the_accounting_daemon_goes_away(project):
    switch = Path(os.environ["SLURM_CONF"]).with_name("no-accounting")
    runs = {name: project.probe(name) for name in ("gone", "live")}
    project.write(runs)
    project.up()
    project.await_starts(None, 2)
    switch.touch()
    try:
        slurm("sacctmgr", "--immediate", "shutdown")
        slurm("scancel", "--name", project.status()["gone"]["id"])
        eventually(lambda: len(project.bed.jobs("all")) == 1, "the controller to forget the job", pause=0.5)
        assert {name: run["state"] for name, run in project.status().items()} == {"gone": "unknown", "live": "running"}
        project.write(runs | {"new": project.probe("new")})
        assert "Skipped: the limits" in project.up()
        project.await_starts("new")
        project.write({"gone": runs["gone"]})
        project.up()
        assert project.bed.jobs() == []
    finally:
        switch.unlink()
    project.await_state("gone", "cancelled")
    assert len(project.starts(None)) == 3
