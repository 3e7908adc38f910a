"""Each of the soak's detectors fires on a fault that is planted in real workers, and on nothing else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak import census, journal, processes, workers
from benchmarks.soak.stages import LocalStage
from tests.harness.waiting import eventually

LIGHT = Path(workers.__file__).with_name("light.py")


class Plot:
    def __init__(self, folder):
        self.stage = LocalStage(folder)
        self.journal, self.output = journal.Journal(self.stage.bed.shared), folder / "output"
        self.output.mkdir()
        self.started = []

    def spawn(self, *words, **environment):
        environment = os.environ | environment | {processes.MARK: self.stage.mark}
        self.started.append(subprocess.Popen([sys.executable, *words], env=environment, start_new_session=True))
        return self.started[-1]

    def worker(self, rank=0, port=1, until="saved"):
        since = len(self.journal.entries())
        meeting = {"MASTER_ADDR": "here", "MASTER_PORT": str(port), "TRAINSTACK_RESTART": "0"}
        self.spawn(LIGHT, self.stage.bed.shared, "a", "1", RANK=str(rank), TRAINSTACK_OUTPUT=self.output, **meeting)
        eventually(lambda: rank in self.journal.ranks(until, "a", 1, since), pause=0.02)

    def kill_all(self):
        for process in self.started:
            process.kill()
            process.wait()

    def duplicates(self):
        return list(journal.duplicates(self.journal.entries()))

    def lost(self):
        self.kill_all()
        return list(journal.lost_checkpoints(self.journal.entries(), Path))


@pytest.fixture
def plot(tmp_path):
    made = Plot(tmp_path)
    made.worker()
    yield made
    made.kill_all()


def test_a_gang_that_is_killed_and_resumes_is_no_fault(plot):
    plot.worker(rank=1)
    plot.kill_all()
    plot.worker(port=2)
    assert plot.duplicates() == plot.lost() == census.orphans(plot.stage) == []


@pytest.mark.parametrize("second", [{"rank": 0}, {"rank": 1, "port": 2}])
def test_a_worker_beside_one_of_another_job_is_a_duplicate(plot, second):
    plot.worker(**second, until="started")
    assert "started beside rank 0" in plot.duplicates()[0]


def test_a_start_after_completion_is_a_duplicate(plot):
    plot.kill_all()
    plot.journal.note_completed("a", 1)
    plot.worker()
    assert "after the run had completed" in plot.duplicates()[0]


def test_two_jobs_on_the_scheduler_are_a_duplicate(plot):
    supervisor = ("-c", "import time; time.sleep(60)", "trainstack.targets.local.supervisor", "test-a-0123abcd", "3")
    plot.spawn(*supervisor)
    eventually(plot.stage.live_jobs)
    assert census.twins(plot.stage) == set()
    plot.spawn(*supervisor)
    assert eventually(lambda: census.twins(plot.stage), seconds=10) == {"`a` had 2 live jobs at once"}


def test_a_process_or_a_job_that_is_left_is_an_orphan(plot):
    (plot.stage.bed.spool / "jobs" / "test-a").mkdir(parents=True)
    job, process = census.orphans(plot.stage)
    assert job == "test-a on the scheduler" and "light.py" in process


def test_a_start_from_an_earlier_step_is_a_lost_checkpoint(plot):
    plot.kill_all()
    shutil.rmtree(plot.output / "rank-0")
    plot.worker()
    assert "resumed at step 0, after saving step" in plot.lost()[0]


def test_a_damaged_checkpoint_is_lost(plot):
    plot.kill_all()
    for path in plot.output.glob("rank-0/step-*"):
        path.write_bytes(path.read_bytes()[:100])
    assert "gone or changed" in plot.lost()[0]
    plot.worker(until="unreadable")
    assert "could not read" in plot.lost()[0]


def test_other_weights_at_the_same_step_are_a_lost_checkpoint(plot):
    plot.kill_all()
    saved = [entry for entry in plot.journal.entries() if entry["event"] == "saved"][-1]
    assert "other weights" in next(journal.lost_checkpoints([saved, saved | {"event": "resumed", "weights": ""}], Path))


def test_a_dead_process_is_no_kill(plot):
    (worker,) = plot.stage.workers()
    assert processes.kill(worker)
    eventually(lambda: worker.status() == "zombie")
    assert not processes.kill(worker)
