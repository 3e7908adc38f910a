"""The local scheduler, driven through `RunService` with real supervisors and launchers."""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from tests.harness.local_bed import LocalBed
from tests.harness.project import PROBE, Project
from tests.harness.service import SERVICE, apply
from tests.harness.waiting import eventually
from tests.unit.stacks import definition_of
from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.names import Scope
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.targets import connect, parse_target
from trainstack.targets.local.queue import LocalQueue, LocalQueueInputs
from trainstack.targets.local.spool import JobFolder
from trainstack_trainer.node import devices

GPUS = "0, GPU-aa, NVIDIA H100 80GB HBM3\n1, GPU-bb, NVIDIA H100 80GB HBM3\n2, GPU-cc, NVIDIA A10\n"


class Machine:
    def __init__(self, bed):
        self.bed, self.watch = bed, Project(bed.folder, {}, bed)

    def submit(self, name, stack="s", queues=None, emulate=4, secrets=None, previous=None, of_sweep=None, **keys):
        run = {"script": str(PROBE), "launcher": "direct", "args": [str(self.bed.shared), name], **keys}
        run = {key: value for key, value in run.items() if value is not None}
        run |= {"sweep": {"n": [1]}, "env": {"N": "${{ n }}"}} if of_sweep else {}
        config = {"target": {"emulate_gpus": emulate}, "queues": queues or {}, "runs": {name: run}}
        planned = plan_stack(config, Planner(Scope("p", stack, self.bed.folder)), parse_target)
        assert planned.problems == []
        target = planned.target
        (plan,) = planned.runs.values()
        definition = definition_of(target, plan, self.bed.folder, ledger="ledger", secrets=secrets, sweep=of_sweep)
        self.scheduler = connect(definition.connection)
        self.scheduler.prepare()
        for queue in planned.queues.values():
            if not queue.spec.existing:
                inputs = target.render_queue(queue) | {"site": definition.connection.dump(), "ledger": "ledger"}
                LocalQueue().apply(LocalQueueInputs.load(inputs), None, threading.Event())
        return apply(definition, previous)

    def status(self, job):
        return self.scheduler.observe(job.handle)

    def await_state(self, job, state):
        eventually(lambda: self.status(job).state == state, state)
        return self.status(job)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._installed.cache_clear()
    with LocalBed(tmp_path) as bed:
        yield Machine(bed)
    devices._installed.cache_clear()


def test_a_queue_holds_runs_of_other_stacks_and_lets_them_in_by_priority(machine):
    machine.submit("holder", queues={"q": {"gpus": 2}}, queue="q", gpus=2)
    theirs = {"stack": "other", "queues": {"borrowed": {"existing": "q"}}, "queue": "borrowed"}
    low = machine.submit("low", gpus=1, **theirs)
    high = machine.submit("high", gpus=2, priority=5, **theirs)
    assert machine.status(high).reason == "waiting for GPUs in queue q: it needs 2, and 2 of 2 are in use"
    machine.watch.finish("holder")
    machine.watch.await_starts("high")
    assert machine.status(low).state == "queued"
    machine.watch.finish("high")
    machine.watch.await_starts("low")


@pytest.mark.parametrize(
    ("limit", "asked", "reason"),
    [({"cpus": 1}, {"cpus_per_node": 0.6}, "CPUs"), ({"memory": "1Gi"}, {"memory_per_node": "600Mi"}, "600Mi of 1Gi")],
)
def test_a_queue_counts_cpus_and_memory(machine, limit, asked, reason):
    first, second = (machine.submit(name, queues={"q": limit}, queue="q", **asked) for name in "ab")
    assert machine.status(first).state == "running"
    assert machine.status(second).state == "queued" and reason in machine.status(second).reason


def test_real_gpus_are_handed_out_by_type_and_without_overlap(machine, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{GPUS}'\n")
    (tmp_path / "bin" / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    machine.submit("small", emulate=0, gpus=1, gpu_type="a10")
    machine.submit("pair", emulate=0, nodes=2, gpus_per_node=1)
    machine.submit("cpu", emulate=0)
    monkeypatch.setenv("TRAINSTACK_HOME", str(tmp_path / "home" / "colleague"))
    late = machine.submit("late", emulate=0, gpus=1)

    def seen(name, ranks=1):
        return sorted(start["env"]["CUDA_VISIBLE_DEVICES"] for start in machine.watch.await_starts(name, ranks))

    try:
        assert (seen("small"), seen("pair", 2), seen("cpu")) == (["2"], ["0", "1"], [""])
        assert "1 GPU of this machine" in machine.status(late).reason
        machine.watch.finish("small")
        assert seen("late") == ["2"]
    finally:
        SERVICE.delete(late)


def test_limits_and_retries_change_in_place(machine):
    job = machine.submit("a", time_limit="1h")
    machine.watch.await_starts("a")
    machine.submit("a", previous=job, time_limit="1s", retries=3, priority=1)
    assert machine.await_state(job, "failed").reason == "it reached its time limit of 1s"
    assert len(machine.watch.starts("a")) == 1


def test_retries_are_counted(machine):
    job = machine.submit("a", script=None, launcher=None, command=["sh", "-c", "echo try >> tries; exit 3"], retries=2)
    assert "code 3" in machine.await_state(job, "failed").reason
    with open(f"{job.handle.output}/tries") as tries:
        assert tries.read() == "try\n" * 3


def test_a_run_that_resumes_gets_all_its_retries_again(machine):
    run = {"script": None, "launcher": None, "command": ["sh", "-c", "echo try >> tries; exit 3"], "retries": 1}
    job = machine.submit("a", time_limit="1h", **run)
    machine.await_state(job, "failed")
    machine.await_state(machine.submit("a", previous=job, time_limit="2h", **run), "failed")
    with open(f"{job.handle.output}/tries") as tries:
        assert tries.read() == "try\n" * 4


def test_a_waiting_job_gets_the_new_value_of_a_secret(machine):
    machine.submit("holder", gpus=4)
    job = machine.submit("a", gpus=1, secrets={"PROBE_TOKEN": "old"})
    machine.submit("a", gpus=1, secrets={"PROBE_TOKEN": "new"}, previous=job)
    machine.watch.finish("holder")
    assert [start["token"] for start in machine.watch.await_starts("a")] == ["wen"]


@pytest.mark.parametrize(
    ("victims", "state"),
    [(["supervisor"], "lost"), (["runtime.zip"], "failed"), (["supervisor", "runtime.zip"], "lost")],
)
def test_no_process_is_left_whatever_is_killed(machine, victims, state):
    daemon = "setsid sleep 300 & exec " + " ".join([sys.executable, str(PROBE), '"$@"'])
    job = machine.submit("a", script=None, command=["sh", "-c", daemon, "sh"], nodes=2)
    machine.watch.await_starts("a", 2)
    for process in [process for word in victims for process in machine.bed.processes(word)]:
        process.kill()
    machine.await_state(job, state)
    if len(victims) == 2:  # Nothing of ours is left to clean up, until the job is removed or resumed.
        SERVICE.delete(job)
    eventually(lambda: not machine.bed.processes(), "every process to end")


def test_no_process_id_is_stored_and_a_stranger_is_never_signalled(machine):
    job = machine.submit("a")
    machine.watch.await_starts("a")
    ids = {process.pid for process in machine.bed.processes()}
    stored = [json.loads(path.read_text()) for path in machine.bed.spool.glob("jobs/*/*.json")]
    assert stored and not any(value in ids for each in stored for value in each.values() if isinstance(value, int))
    machine.bed.close()
    with subprocess.Popen(["sleep", "60"]) as stranger:
        SERVICE.delete(job)
        time.sleep(0.1)
        assert stranger.poll() is None
        stranger.kill()


def test_a_job_that_another_resource_adopted_survives_the_old_ones_delete(machine):
    job = machine.submit("a")
    assert apply(job.definition).claim != job.claim
    SERVICE.delete(job)
    assert machine.status(job).state == "running"
    assert len(machine.watch.await_starts("a")) == 1


def test_a_job_of_another_machine_is_unreachable_and_not_lost(machine):
    job = machine.submit("a")
    machine.watch.await_starts("a")
    machine.bed.vanish()
    with pytest.raises(Unreachable, match="submitted on elsewhere"):
        machine.scheduler.observe(replace(job.handle, origin="elsewhere"))


def test_files_of_a_newer_release_are_refused(machine):
    job = machine.submit("a", suspend=True, previous=machine.submit("a"))
    next(machine.bed.spool.glob("jobs/*/status.json")).write_text('{"format": 2}')
    with pytest.raises(TrainstackError, match="newer trainstack"):
        machine.status(job)


def test_a_run_resumes_if_its_replacement_was_killed_between_the_two_jobs(machine, monkeypatch):
    old = machine.submit("a")
    machine.watch.await_starts("a")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(JobFolder, "set_job", Mock(side_effect=KeyboardInterrupt))
        machine.submit("a", env={"CHANGED": "yes"})
    assert machine.status(old).needs_new_job
    machine.submit("a", previous=old)
    assert machine.watch.await_starts("a", 2)[1]["resumed"]
