"""How often a wait asks Volcengine, by a clock that the test moves, and what it learns from the runs' files."""

import contextlib
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from trainstack.common.errors import Unreachable
from trainstack.common.names import Scope
from trainstack.planning.connection import Connection
from trainstack.runs.model import Budget, Handle, JobMetadata
from trainstack.runs.status import State
from trainstack.targets.volcengine import api, listing
from trainstack.targets.volcengine.api import Api, Unanswered
from trainstack.targets.volcengine.scheduler import VolcengineScheduler
from trainstack_trainer.node import records

CONNECTION = Connection({"kind": "volcengine", "region": "cn-beijing", "endpoint": "http://127.0.0.1:1"})


def stamp(seconds_ago):
    return f"{datetime.fromtimestamp(time.time() - seconds_ago, UTC):%Y-%m-%dT%H:%M:%SZ}"


class Platform:
    """Answers in place of the SDK, and notes when it was asked."""

    def __init__(self, folder):
        self.folder, self.now, self.jobs, self.asked, self.is_down = folder, 0, [], [], False
        self.after_a_page = lambda: None

    def send(self, action, request, service):
        self.asked.append(self.now)
        if self.is_down:
            raise Unanswered("Volcengine does not answer.")
        if action == "GetJob":
            return {"RetryConfig": {"MaxRetryTimes": 1}}
        if action == "ListJobInstances":
            return {"Items": [{"Index": "0", "Status": {"ExitCode": 7}}], "TotalCount": 1}
        found = [job for job in self.jobs if (request.name_contains or "") in job["Name"]]
        self.after_a_page()
        start = (request.page_number - 1) * request.page_size
        return {"Items": [dict(job) for job in found[start : start + request.page_size]], "TotalCount": len(found)}

    def add(self, key, state="Running", retries=0, stack="dev"):
        name = Scope("p", stack, self.folder).name(None, key)
        handle = Handle(CONNECTION, name, key, "f" * 32, str(self.folder / name), 1, 0)
        description = JobMetadata.of(handle, "ledger", "claim", Budget(retries, "", 0), 1).text()
        job = {"Id": f"t-{self.folder.name}-{len(self.jobs)}", "Name": handle.id, "Description": description}
        self.jobs.append(job | {"CreateTime": stamp(60), "ResourceConfig": {}, "Status": {"State": state}})
        return handle

    def watch(self, handles, seconds):
        """Looks at every run once a second."""
        for _ in range(seconds):
            for handle in handles:
                with contextlib.suppress(Unreachable):
                    observe(handle)
            self.now += 1


def observe(handle):
    return VolcengineScheduler(CONNECTION).observe(handle)


def record(handle, state, seconds_ago=0):
    written = records.Record(handle.run, handle.fingerprint, 0, 1, "host", 0, state, time.time() - seconds_ago)
    records.write_record(handle.output, written)


@pytest.fixture
def platform(tmp_path, monkeypatch):
    made, client = Platform(tmp_path), VolcengineScheduler(CONNECTION).api
    monkeypatch.setenv("VOLC_AK", "access")
    monkeypatch.setenv("VOLC_SK", "secret")
    monkeypatch.setattr(Api, "_send", lambda _, *arguments: made.send(*arguments))
    monkeypatch.setattr(api, "_PAUSES_SECONDS", (0, 0, 0, 0))
    monkeypatch.setattr(listing, "_listings", {client: listing.SharedListing(client, lambda: made.now)})
    return made


@pytest.mark.parametrize("trouble", [None, "outage", "files that show an end"])
def test_a_wait_asks_at_most_15_times_in_100_s_and_then_twice_a_minute(platform, trouble):
    for number in range(300):
        platform.add(f"of another stack {number}", stack="prod")
    handles = [platform.add(key) for key in ("sweep/lr=1", "sweep/lr=2", "evaluate", "训练")]
    platform.watch(handles, 1)
    platform.is_down = trouble == "outage"
    if trouble == "files that show an end":
        for handle in handles:
            record(handle, "failed")
    platform.watch(handles, 99)
    first = len(platform.asked)
    platform.watch(handles, 180)
    assert 8 <= first <= 15 and len(platform.asked) - first == 6


def test_a_start_progress_and_success_are_seen_in_the_files_between_two_lists(platform):
    handle = platform.add("a", "Queueing")
    record(handle, "running", seconds_ago=600)  # An earlier job was killed.
    assert observe(handle).state is State.QUEUED
    record(handle, "running")
    records.metrics_path(handle.output).write_text('{"step": 3}\n')
    assert observe(handle).summary() == "running: step 3"
    record(handle, "completed")
    assert observe(handle).state is State.COMPLETED and len(platform.asked) == 1


def test_a_failure_in_the_files_is_confirmed_at_once_but_never_taken_alone(platform):
    handle = platform.add("a")
    platform.watch([handle], 110)
    record(handle, "failed")
    assert observe(handle).state is State.RUNNING
    platform.jobs[0]["Status"] = {"State": "Failed"}
    platform.now += 1
    assert observe(handle).state is State.FAILED


def test_our_own_change_and_a_job_not_asked_about_before_renew_the_list(platform):
    handle = platform.add("a")
    platform.watch([handle], 110)
    with VolcengineScheduler(CONNECTION).lock(handle.name, "ledger"):
        platform.jobs[0]["Status"] = {"State": "Stopped"}
    assert observe(handle).state is State.CANCELLED
    platform.now += 2
    platform.jobs[0]["Status"] = {"State": "Running"}  # Another process has resumed it with more time.
    assert observe(replace(handle, revision="other")).state is State.RUNNING


def test_an_outage_is_an_error_until_the_service_answers(platform):
    handle = platform.add("a")
    observe(handle)
    platform.is_down = True
    platform.watch([handle], 5)
    with pytest.raises(Unreachable):
        observe(handle)
    platform.is_down = False
    platform.watch([handle], 5)
    assert observe(handle).state is State.RUNNING


def test_what_a_job_that_has_ended_can_tell_is_asked_once(platform):
    handle = platform.add("a", retries=1)
    platform.jobs[0]["Status"] = {"State": "Failed", "EndTime": stamp(600)}
    assert all("exited with code 7" in observe(handle).reason for _ in range(5))
    assert len(platform.asked) == 3


def test_a_job_is_not_missed_when_the_list_shrinks_between_two_pages(platform):
    handles = [platform.add(f"run {number}") for number in range(101)]
    platform.after_a_page = lambda: len(platform.jobs) == 101 and platform.jobs.pop(0)
    assert handles[-1].name in {job.metadata.name for job in VolcengineScheduler(CONNECTION).list_jobs(None)}


def test_a_retry_that_does_not_count_is_ordered_by_its_time_and_leaves_the_budget(platform):
    handle = platform.add("a", retries=1)
    first = platform.jobs[0] | {"Status": {"State": "Stopped", "RetriedTimes": 1}}
    free = {"State": "Failed", "RetriedTimes": 1, "ConsumeRetriedTimes": False, "EndTime": stamp(0)}
    platform.jobs = [
        first | {"Id": "t-retry", "InitialId": first["Id"], "CreateTime": stamp(30), "Status": free},
        first,
    ]
    assert observe(handle).summary() == "queued: waiting for the retry of t-retry"
