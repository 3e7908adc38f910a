"""What a Slurm controller does after a SIGKILL, when it has lost its last few seconds."""

import json
import time
from dataclasses import replace

import pytest

from trainstack.runs.model import Handle, State
from trainstack.targets import remote
from trainstack.targets.slurm import agent
from trainstack.targets.slurm import scheduler as client
from trainstack.targets.submission import Submission

SITE = {"kind": "slurm", "host": "", "ssh_config": "", "python": "python3"}


class Controller:
    """Answers the agent's commands."""

    def __init__(self):
        self.jobs, self.accounts, self.next_id = {}, [], 40
        self.cancels_to_lose, self.comeback = 0, None

    def run(self, words, *_, **__):
        return 0, getattr(self, words[0])(*words[1:]) or "", ""

    def sbatch(self, *flags):
        given = dict(flag[2:].split("=", 1) for flag in flags if "=" in flag)
        self.jobs[str(self.next_id)] = ["RUNNING", "None", given["job-name"], given["comment"]]
        self.next_id += 1
        return str(self.next_id - 1)

    def scancel(self, number):
        self.cancels_to_lose -= 1
        if self.cancels_to_lose < 0:
            self.jobs[number][0] = "CANCELLED"

    def squeue(self, *_):
        if self.comeback and time.monotonic() > self.comeback:
            self.jobs["40"][0], self.comeback = "PENDING", None
        return "\n".join("|".join([number, *job]) for number, job in self.jobs.items())

    def sacct(self, *_):
        return "\n".join(self.accounts)

    def live(self):
        return [number for number, job in self.jobs.items() if job[0] != "CANCELLED"]


@pytest.fixture
def controller(monkeypatch):
    monkeypatch.setattr(agent, "run", (made := Controller()).run)
    monkeypatch.setattr(remote, "_STOP_SECONDS", 2)
    for name, value in {"_FRESH_SECONDS": -1, "_UNSAVED_SECONDS": 0.6, "_cancelled_at": {}, "_surveys": {}}.items():
        monkeypatch.setattr(client, name, value, raising=False)
    return made


@pytest.fixture
def slurm(controller):
    made = client.SlurmScheduler(SITE)
    made.poll_seconds, made.cancel_again_seconds = 0.01, made.cancel_again_seconds / 100
    return made


@pytest.fixture
def job(slurm, tmp_path):
    handle = Handle(SITE, "test-a", "a", "f" * 32, str(tmp_path / "output"), 1, 0)
    request, scheduling = json.dumps({"manifest": {"code": None}}), {"retries": 0, "suspend": False}
    slurm.apply(made := Submission(handle, "ledger", "claim", scheduling, request, {}, {"script": ""}), None)
    return made


def test_a_job_that_is_held_after_a_failed_launch_is_submitted_anew(controller, slurm, job):
    controller.jobs["40"][:2] = "PENDING", "launch failed requeued held"
    status = slurm.observe(job.handle)
    assert status.stuck and status.withdrawn and "`pulumi up`" in status.reason
    slurm.apply(job, job)
    assert controller.live() == ["41"]


def test_a_suspended_run_whose_job_has_come_back_needs_an_update(controller, slurm, job):
    suspended = replace(job, handle=replace(job.handle, suspended=True))
    slurm.apply(suspended, job)
    controller.jobs["40"][0] = "RUNNING"
    assert slurm.observe(suspended.handle).withdrawn
    slurm.apply(suspended, suspended)
    assert controller.live() == []


def test_a_cancellation_that_is_lost_is_sent_again(controller, slurm, job):
    controller.cancels_to_lose = 1
    slurm.remove(job.handle, "claim")
    assert controller.live() == []


def test_destroy_stops_a_job_that_comes_back_after_its_cancellation(controller, slurm, job):
    controller.comeback = time.monotonic() + 0.5
    slurm.remove(job.handle, "claim")
    slurm.clear_stack("stack", "ledger", ())
    assert controller.comeback is None and controller.live() == []


def test_a_job_that_only_the_accounts_call_running_is_lost(controller, slurm, job):
    controller.jobs.clear()
    controller.accounts = [f"40|RUNNING|{int(time.time())}|{job.handle.id}"]
    assert slurm.observe(job.handle).state is State.LOST


def test_a_job_with_the_id_of_its_lost_forerunner_is_not_stopped_in_its_place(controller, slurm, job):
    controller.jobs, controller.next_id = {}, 40
    resumed = replace(job, scheduling=job.scheduling | {"retries": 1})
    slurm.apply(resumed, job)
    slurm.apply(resumed, resumed)
    assert controller.live() == ["40"]
