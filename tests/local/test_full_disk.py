"""The local scheduler when no file can take another byte."""

import contextlib
import resource

import psutil
import pytest

from tests.harness.service import SERVICE
from tests.local.test_scheduler import machine  # noqa: F401 - a fixture

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits other processes")


@contextlib.contextmanager
def full_disk(*processes):
    """A limit on the size of files needs no root, and like a full disk it allows empty ones."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for process in (psutil.Process(), *processes):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_job_can_be_removed(machine):  # noqa: F811
    job = machine.submit("a")
    machine.watch.await_starts("a")
    with full_disk(*machine.bed.processes("local.supervisor")):
        SERVICE.delete(job)
    assert not machine.watch.is_alive("a") and machine.bed.objects() == []


def test_a_job_that_an_update_stopped_resumes_although_its_supervisor_could_not_say_so(machine):  # noqa: F811
    job = machine.submit("a")
    machine.watch.await_starts("a")
    with full_disk(*machine.bed.processes("local.supervisor")):
        SERVICE.stop_runs([job.as_stoppable()])
    machine.submit("a", previous=job)
    assert machine.status(job).state == "running"
    assert machine.watch.await_starts("a", 2)[1]["resumed"]
