"""A sweep's `max_parallel`, and Slurm's limits on submitted jobs."""

import json
import os
from dataclasses import replace

import pytest

from tests.harness.service import SERVICE, apply
from tests.harness.slurm_controller import CONNECTION, Controller, definition
from tests.unit.stacks import errors, plan
from tests.unit.test_slurm_script import program
from trainstack import targets
from trainstack.common.errors import TrainstackError
from trainstack.common.poll import Backoff
from trainstack.runs.model import Scheduling
from trainstack.runs.service import RunService
from trainstack.runs.status import State
from trainstack.targets.slurm import agent, scheduler, surveyor


class Killed(BaseException):
    pass


class Singletons(Controller):
    """After each command it starts what Slurm would, on a cluster with `room` for so many jobs."""

    def __init__(self):
        super().__init__()
        self.first_state, self.room, self.updates_left, self.refusal = "PENDING", 100, None, ""
        self.folders, self.dependencies, self.terms_set = {}, {}, 0

    def run(self, words, script="", secrets=None, hold=None):
        if words[:2] == ["scontrol", "update"]:
            reply = self.update(**dict(word.split("=", 1) for word in words[2:]))
        else:
            reply = super().run(words, script, secrets, hold)
        self.schedule()
        return reply

    def sbatch(self, *flags):
        given, number = dict(flag[2:].split("=", 1) for flag in flags if "=" in flag), super().sbatch(*flags)
        self.folders[number], self.dependencies[number] = given["chdir"], given.get("dependency", "").split(",")
        return number

    def update(self, **settings):
        if self.updates_left == 0:
            raise Killed
        self.updates_left = self.updates_left and self.updates_left - 1
        if self.refusal:
            return 1, "", self.refusal
        job = self.jobs[number := settings["JobId"]]
        job[2] = settings.get("JobName", job[2])
        if "Dependency" in settings and job[0] != "PENDING":
            return 1, "", "Job is no longer pending execution"
        if "Dependency" in settings:
            self.dependencies[number] = settings["Dependency"].split(",")
            self.terms_set += len(self.dependencies[number])
        return 0, "", ""

    def squeue(self, *_):
        tails = {n: f"\x1f{','.join(self.dependencies[n]) or '(null)'}\x1f{self.folders[n]}" for n in self.jobs}
        return "\n".join("|".join([number, *job]) + tails[number] for number, job in self.jobs.items())

    def schedule(self):
        """Like Slurm, it drops a dependency for good once that is fulfilled, `singleton` included."""
        for number in self.in_state("PENDING"):
            self.dependencies[number] = [term for term in self.dependencies[number] if self.blocks(term, number)]
            self.jobs[number][1] = "Dependency" if self.dependencies[number] else "Resources"
            if not self.dependencies[number] and len(self.in_state("RUNNING")) < self.room:
                self.jobs[number][0] = "RUNNING"

    def blocks(self, term, number):
        if term == "singleton":
            ahead = self.in_state("RUNNING") + [other for other in self.in_state("PENDING") if other < number]
            return any(self.jobs[other][2] == self.jobs[number][2] for other in ahead)
        return term.partition(":")[2] in self.in_state("RUNNING") + self.in_state("PENDING")

    def in_state(self, state):
        return [number for number, job in self.jobs.items() if job[0] == state]

    def finish(self, number):
        self.jobs[number][0] = "COMPLETED"
        self.schedule()

    def drain(self):
        """Ends the oldest running job again and again, and returns how many ran before each."""
        counts = []
        while running := self.in_state("RUNNING"):
            counts.append(len(running))
            self.finish(running[0])
        return counts


@pytest.fixture
def controller(monkeypatch):
    monkeypatch.setattr(agent, "run", (made := Singletons()).run)
    monkeypatch.setattr(scheduler, "_clusters", {})
    return made


def limited(wanted, limit):
    return replace(wanted, scheduling=Scheduling({"suspend": False} | ({"max_parallel": limit} if limit else {})))


def point(folder, number, limit, sweep="s", **fields):
    run = f"{sweep}/n={number}"
    request = json.dumps({"manifest": {"code": None, "run": run}})
    wanted = definition(folder / "a|b\nc" / run, f"{sweep}{number}")
    return limited(replace(wanted, run=run, sweep=f"test-{sweep}", request=request, **fields), limit)


def up(jobs, limit):
    scheduler._clusters.clear()
    return [apply(limited(job.definition, limit), job) for job in jobs]


def states(jobs):
    scheduler._clusters.clear()
    return [SERVICE.refresh(job).status.state for job in jobs]


def test_a_new_point_takes_the_place_of_one_that_has_left(controller, tmp_path):
    jobs = [apply(point(tmp_path, number, 3)) for number in range(3)]
    SERVICE.delete(jobs[1])
    later = [apply(point(tmp_path, number, 3)) for number in (3, 4)]
    assert states(later) == [State.RUNNING, State.QUEUED]
    assert "`max_parallel: 3`" in SERVICE.refresh(later[1]).status.reason


@pytest.mark.parametrize(
    ("before", "after", "running"),
    [
        (2, 4, [4, 4, 4, 4, 3, 2, 1]),
        (4, 2, [4, 3, 2, 2, 2, 2, 1]),
        (4, 1, [4, 3, 2, 1, 1, 1, 1]),
        (None, 2, [5, 4, 3, 2, 2, 2, 1]),
        (2, None, [5, 5, 5, 4, 3, 2, 1]),
    ],
)
def test_a_limit_changes_in_place_and_holds_if_jobs_end_in_order(controller, tmp_path, before, after, running):
    controller.room = 5
    jobs = up([apply(point(tmp_path, number, before)) for number in range(7)], after)
    assert len(controller.jobs) == 7 and all(state.live for state in states(jobs))
    assert controller.drain() == running


def test_a_point_that_is_added_with_a_lower_limit_waits_for_the_jobs_beyond_it(controller, tmp_path):
    for number in range(3):
        apply(point(tmp_path, number, 3))
    apply(point(tmp_path, 3, 2))
    controller.finish("40")
    assert controller.in_state("PENDING") == ["43"]
    assert controller.drain() == [2, 2, 1]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 2), (None, 2)])
def test_a_changed_limit_holds_when_waiting_points_are_removed(controller, tmp_path, before, after):
    controller.room = 2
    jobs = up([apply(point(tmp_path, number, before)) for number in range(8)], after)
    controller.room = 100
    for job in jobs[2:4]:
        SERVICE.delete(job)
    assert states(jobs[:2] + jobs[4:]) == [State.RUNNING] * 2 + [State.QUEUED] * 4
    assert all("`max_parallel: 2`" in SERVICE.refresh(job).status.reason for job in jobs[4:])
    assert controller.drain() == [2, 2, 2, 2, 2, 1]


def test_after_a_limit_is_lowered_a_point_waits_for_all_that_run_in_its_lane(controller, tmp_path):
    jobs = up([apply(point(tmp_path, number, 4)) for number in range(8)], 2)
    SERVICE.delete(jobs[4])
    controller.finish("42")
    assert controller.in_state("RUNNING") == ["40", "41", "43"]
    controller.finish("40")
    assert controller.in_state("RUNNING") == ["41", "43", "46"]
    assert controller.drain() == [3, 2, 2, 2, 1]


def test_lowering_a_limit_takes_a_few_dependencies_for_each_job(controller, tmp_path):
    up([apply(point(tmp_path, number, 12)) for number in range(24)], 2)
    assert 0 < controller.terms_set <= 2 * 24
    apply(point(tmp_path, 24, 2))
    assert all(controller.dependencies[number] == ["singleton"] for number in controller.in_state("PENDING"))


def test_jobs_that_were_submitted_without_a_note_of_their_sweep_get_its_limit_at_once(controller, tmp_path):
    controller.room = 1
    jobs = [apply(point(tmp_path, number, None)) for number in range(4)]
    apply(point(tmp_path, 0, None, sweep="s2"))
    for path in (tmp_path / "home" / "slurm").glob("*.json"):
        agent.note(path.stem, {"sweep": None, "lane": None, "nice": None})
    up(jobs[-1:], 2)
    assert [job[2][-5:] for job in controller.jobs.values()] == [".1of2", ".2of2", ".1of2", ".2of2", "fffff"]


@pytest.mark.parametrize(("before", "then"), [(2, 2), (2, 4), (None, None)])
def test_after_a_kill_in_the_change_of_a_limit_the_next_up_sets_its_own(controller, tmp_path, before, then):
    controller.room = 0
    jobs = [apply(point(tmp_path, number, before)) for number in range(6)]
    controller.updates_left = 3
    with pytest.raises(Killed):
        up(jobs, 4)
    controller.updates_left = None
    up(jobs, then)
    controller.room = 100
    controller.schedule()
    assert len(controller.jobs) == 6 and max(controller.drain()) == (then or 6)


@pytest.mark.parametrize("updates", range(8))
@pytest.mark.parametrize(("before", "killed", "then"), [(1, 2, 2), (2, 1, 2), (None, 2, 2), (None, 2, None)])
def test_a_kill_at_any_step_starts_no_job_and_leaves_no_trace(controller, tmp_path, before, killed, then, updates):
    controller.room = 2
    jobs = [apply(point(tmp_path, number, before)) for number in range(5)]
    controller.room, controller.updates_left = 100 if before else 2, updates
    with pytest.raises(Killed):
        up(jobs, killed)
    assert len(controller.in_state("RUNNING")) <= 2
    controller.updates_left = None
    up(jobs, then)
    assert [controller.dependencies[n] for n in controller.in_state("PENDING")] == [["singleton"] if then else []] * 3


def test_a_site_that_forbids_the_change_gets_no_job_restarted(controller, tmp_path):
    jobs = [apply(point(tmp_path, number, 2)) for number in range(3)]
    controller.refusal = "Access/permission denied"
    for job in jobs:
        with pytest.raises(TrainstackError, match="new `max_parallel`: Access/permission denied"):
            apply(limited(job.definition, 1), job)
    assert controller.live() == ["40", "41", "42"]


def test_other_dependencies_stay_through_every_change(controller, tmp_path):
    first, other = (apply(definition(tmp_path / name, name)) for name in ("first", "other"))
    script = f"#SBATCH --dependency=afterany:{scheduler.SlurmScheduler(CONNECTION).jobs(other.handle.name)[0].id}\n"
    jobs = [apply(point(tmp_path, number, 1, after=(first.handle,), script=script)) for number in range(2)]
    assert controller.dependencies["43"] == ["afterany:41", "afterok:40", "singleton"]
    up(up(jobs, 2), None)
    assert controller.dependencies["42"] == controller.dependencies["43"] == ["afterany:41", "afterok:40"]


def test_a_dependency_that_slurm_cannot_add_to_is_refused(tmp_path):
    run = {"module": "a", "args": "${{ n }}", "sweep": {"n": [1]}, "max_parallel": 1}
    run["slurm"] = {"directives": {"dependency": "afterok:1?afterok:2"}}
    assert "cannot add" in str(errors(plan(tmp_path, {"target": {"kind": "slurm"}, "runs": {"a": run}})))


def test_jobs_that_share_a_name_are_told_apart_without_ids_or_comments(controller, tmp_path, monkeypatch):
    monkeypatch.setattr(Backoff, "due", True)
    monkeypatch.setattr(surveyor, "_PAUSE_FOR_COST", 0)
    jobs = [apply(point(tmp_path, number, 1)) for number in range(3)]
    for path in (tmp_path / "home" / "slurm").glob("*.json"):
        agent.note(path.stem, {"id": None})
    for job in controller.jobs.values():
        job[3] = "the site's own"
    controller.accounts = [f"40|TIMEOUT|{2**31}|{controller.jobs.pop('40')[2]}|{controller.folders['40']}"]
    assert states(jobs) == [State.FAILED, State.RUNNING, State.QUEUED]


@pytest.mark.parametrize(
    ("sbatch", "limit"),
    [
        ("echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1", "AssocMaxSubmitJobLimit"),
        ("echo 'sbatch: error: Slurm job queue full, sleeping and retrying' >&2; exec sleep 600", "MaxJobCount"),
    ],
)
def test_a_job_for_which_there_is_no_room_leaves_no_entry(tmp_path, monkeypatch, sbatch, limit):
    monkeypatch.setattr(scheduler, "_clusters", {})
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for command in ("squeue", "scontrol", "sacctmgr"):
        program(tmp_path / command, "true")
    program(tmp_path / "sbatch", sbatch)
    status = RunService(targets.connect, lambda *_: None).apply(None, point(tmp_path, 0, 1)).status
    assert status.state is State.QUEUED and limit in status.reason
    assert scheduler.SlurmScheduler(CONNECTION).list_jobs(None) == []
    assert not list((tmp_path / "home" / "slurm").glob("*.json"))
