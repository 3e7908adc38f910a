"""How often Slurm is asked while someone waits, and what the runs' files show in between. The clock is the test's."""

import itertools
import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.harness.service import SERVICE, apply
from tests.harness.slurm_controller import CONNECTION, Controller, definition
from trainstack.common.errors import Unreachable
from trainstack.planning.connection import Connection
from trainstack.runs.model import Scheduling
from trainstack.runs.status import State
from trainstack.targets.slurm import agent, scheduler, surveyor
from trainstack.targets.slurm.surveyor import Surveyor
from trainstack_trainer.node import records


class Clock:
    now = 0.0

    def __call__(self):
        self.now += 1e-6
        return self.now


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(scheduler, "_clusters", {})
    monkeypatch.setattr(scheduler, "Surveyor", lambda shell: Surveyor(shell, made))
    return made


@pytest.fixture
def controller(monkeypatch, clock):
    monkeypatch.setattr(agent, "run", (made := Controller()).run)
    return made


def observe(job):
    return scheduler.SlurmScheduler(CONNECTION).observe(job.handle)


def record(job, state):
    fields = job.handle.run, job.handle.fingerprint, 0, 1, "host", 0, state, time.time()
    records.write_record(job.handle.output, records.Record(*fields, error="rank 0 exited with code 7"))


def times_asked(controller, clock, jobs, seconds):
    """The seconds at which a waiting command asks the controller."""
    asked = []
    for clock.now in range(1, seconds):
        controller.calls.clear()
        for job in jobs:
            try:
                observe(job)
            except Unreachable:
                assert controller.squeue is silent
        asked += [clock.now] * len(controller.calls)
    return asked


def silent(*_):
    raise agent.NoAnswer("Connection refused")


@pytest.mark.parametrize("is_down", [False, True])
def test_the_controller_is_asked_ever_less_often_however_many_runs_there_are(controller, clock, tmp_path, is_down):
    jobs = [apply(definition(tmp_path / str(number), f"r{number}")) for number in range(5)]
    assert controller.calls.count("squeue") == 1
    if is_down:
        controller.squeue = silent
    asked = times_asked(controller, clock, jobs, 220)
    assert len([second for second in asked if second <= 100]) == 4
    assert min(later - earlier for earlier, later in itertools.pairwise(asked[1:])) >= 30


def test_poll_interval_is_the_longest_pause(controller, clock, tmp_path):
    scheduler.SlurmScheduler(Connection({**CONNECTION.values, "poll_seconds": 120}))
    asked = times_asked(controller, clock, [apply(definition(tmp_path / "a"))], 330)
    assert asked[-1] - asked[-2] == pytest.approx(120, abs=1)


@pytest.mark.parametrize("was_listed", [False, True])
@pytest.mark.parametrize(("code", "end"), [(0, State.COMPLETED), (7, State.FAILED)])
def test_a_start_progress_and_an_end_are_seen_without_the_controller(
    controller, clock, tmp_path, was_listed, code, end
):
    controller.first_state = "PENDING"
    job = apply(definition(tmp_path / "a"))
    clock.now += 6 if was_listed else 0
    assert observe(job).state is State.QUEUED
    controller.calls.clear()

    record(job, "running")
    records.metrics_path(job.handle.output).write_text('{"step": 4}\n')
    clock.now += 1.1
    assert (observe(job).state, observe(job).metrics) == (State.RUNNING, {"step": 4})
    record(job, end.value)
    clock.now += 1.1
    assert observe(job).state is State.RUNNING  # The script may yet try again.
    Path(job.handle.output, "slurm", job.handle.id, "ended-40").write_text(f"{code}\n")
    clock.now += 1.1
    assert observe(job).state is end and controller.calls == []


def test_the_records_of_an_earlier_job_do_not_make_a_new_one_look_started(controller, tmp_path):
    controller.first_state = "PENDING"
    earlier = definition(tmp_path / "a")
    records.write_record(earlier.output, records.Record("a", earlier.fingerprint, 0, 1, "host", 0, "running", 1))
    assert apply(earlier).status.state is State.QUEUED


def test_a_job_that_another_process_has_submitted_since_the_listing_is_not_lost(
    controller, clock, tmp_path, monkeypatch
):
    watcher = scheduler.SlurmScheduler(CONNECTION)
    watcher.prepare()
    monkeypatch.setattr(scheduler, "_clusters", {})
    job = apply(definition(tmp_path / "a"))
    clock.now += 1.1
    assert watcher.observe(job.handle).state is State.QUEUED


def test_the_accounting_is_asked_once_about_a_job_and_its_outage_makes_no_job_lost(controller, clock, tmp_path):
    gone, live = (apply(definition(tmp_path / name, name)) for name in ("gone", "live"))
    del controller.jobs["40"]
    controller.sacct, clock.now = silent, 100
    assert [observe(job).state for job in (gone, live)] == [State.UNKNOWN, State.RUNNING]
    apply(gone.definition, gone)
    assert controller.live() == ["41"]

    del controller.sacct
    controller.accounts, controller.calls = [f"40|CANCELLED by 0|1|{gone.handle.id}"], []
    for clock.now in (200, 300):
        assert observe(gone).state is State.CANCELLED
    assert controller.calls == ["squeue", "sacct", "squeue"]
    SERVICE.delete(gone)
    assert [path.name for path in (tmp_path / "home" / "slurm").glob("*test-gone-*")] == []


def test_resuming_many_runs_takes_no_listing_for_each(controller, clock, tmp_path):
    controller.first_state = "FAILED"
    jobs = [apply(definition(tmp_path / str(number), f"r{number}")) for number in range(5)]
    controller.calls, clock.now = [], 100
    for job in jobs:
        apply(replace(job.definition, scheduling=Scheduling({"retries": 1, "suspend": False})), job)
    assert (controller.next_id, controller.calls.count("squeue")) == (50, 1)


@pytest.mark.parametrize("end", ["RUNNING", "FAILED", "TIMEOUT"])
def test_a_removed_job_that_the_controller_still_lists_does_not_hold_back_the_next(controller, clock, tmp_path, end):
    job = apply(definition(tmp_path / "a"))
    controller.jobs["40"][0], clock.now = end, 100
    SERVICE.delete(job)
    clock.now = 200
    assert apply(job.definition).status.state.live and list(controller.jobs) == ["40", "41"]


def test_a_live_job_without_an_entry_is_adopted_and_goes_with_its_stack(controller, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler.SlurmScheduler, "cancel_again_seconds", 0.1)
    wanted = apply(definition(tmp_path / "a")).definition
    agent.note(next((tmp_path / "home" / "slurm").glob("test-a-*.json")).stem, None)
    clock.now = 100
    job = apply(wanted)
    assert job.status.state is State.RUNNING and list(controller.jobs) == ["40"]
    SERVICE.delete(job)
    SERVICE.clear_stack(CONNECTION, wanted.stack, wanted.ledger, keep=())
    assert controller.live() == []


def test_what_is_done_to_one_run_reads_the_files_of_no_other(controller, tmp_path, monkeypatch):
    controller.first_state = "PENDING"
    others = [apply(definition(tmp_path / str(number), f"r{number}")) for number in range(5)]
    read, read_folder = set(), agent.read_folder
    monkeypatch.setattr(agent, "read_folder", lambda output, fingerprint: read.add(output) or read_folder(output, "f"))
    job = apply(definition(tmp_path / "a"))
    for terms in ({"retries": 1}, {"queue": "other"}):  # In place, and as a new job.
        job = apply(replace(job.definition, scheduling=Scheduling({"suspend": False, **terms})), job)
    assert observe(job).state is State.QUEUED and controller.live()[5:] == ["46"]
    SERVICE.delete(job)
    assert read == {job.handle.output} and len(controller.live()) == len(others)
    assert scheduler.SlurmScheduler(CONNECTION).jobs("test-a") == []


def test_surveys_that_take_long_leave_most_of_the_time_for_other_work(controller, clock, tmp_path, monkeypatch):
    jobs = [apply(definition(tmp_path / str(number), f"r{number}")) for number in range(5)]
    surveys, survey = [], agent.survey

    def slowly(**arguments):
        surveys.append(clock.now)
        clock.now += 2
        return survey(**arguments)

    monkeypatch.setattr(agent, "survey", slowly)
    monkeypatch.setattr(surveyor, "_MOST_SECONDS_FOR_AN_ENTRY", 1)
    while clock.now < 200:
        clock.now += 0.5
        observe(jobs[0])
    assert 4 < len(surveys) < 10


def test_many_jobs_are_stopped_together_and_those_that_wait_first(controller, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "_IDS_IN_A_COMMAND", 4)
    for number in range(8):
        controller.first_state = "RUNNING" if number < 2 else "PENDING"
        apply(definition(tmp_path / str(number), f"r{number}"))
    slurm, cancelled, scancel = scheduler.SlurmScheduler(CONNECTION), [], controller.scancel
    controller.scancel, clock.now = lambda *ids: cancelled.append(" ".join(ids)) or scancel(*ids), 100
    jobs, controller.calls = slurm.list_jobs(None), []
    slurm.stop_all(jobs)
    assert cancelled == ["47 46 45 44", "43 42", "41 40"] and controller.calls.count("squeue") == 1
    assert all(job.status.needs_new_job for job in slurm.list_jobs(None))


def test_a_job_that_has_started_since_it_was_seen_waiting_gets_its_time_to_save(controller, tmp_path):
    request = json.dumps({"manifest": {"code": None, "stop_grace_seconds": 30}})
    job = apply(replace(definition(tmp_path / "a"), request=request, script=agent.STOP_FILE_VARIABLE))
    slurm = scheduler.SlurmScheduler(CONNECTION)
    (seen,) = slurm.jobs("test-a")
    record(job, "running")
    slurm.cancel(seen)
    assert slurm.is_waiting(seen) and controller.live() == ["40"]
    assert Path(seen.native.files, "stop-40").read_text() == "cancel"
