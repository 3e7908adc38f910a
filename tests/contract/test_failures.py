"""Promises 5, 6 and 11: what counts as success, and what happens when something dies."""

import pytest

from tests.harness.waiting import eventually


@pytest.mark.core
def test_a_failed_run_fails_every_up_until_it_is_given_more_retries(project):
    project.write({"a": project.probe("a", nodes=2, wait="completed")})
    up = project.start_up()
    project.await_starts("a", 2)
    project.fail("a", rank=1)
    assert up.wait() != 0
    for printed in (project.up_log.read_text(), project.up(ok=False)):
        assert "node 1" in printed and "code 7" in printed and "rank 1 ran out of luck" in printed
        assert "Traceback" not in printed
    eventually(lambda: not project.is_alive("a"), "the surviving rank to be stopped")
    assert len(project.starts("a")) == 2
    assert "code 7" in project.trainstack("wait", ok=False)

    project.finish("a")
    project.write({"a": project.probe("a", nodes=2, wait="completed", retries=1)})
    project.up()
    assert [start["resumed"] for start in project.starts("a")] == [False, False, True, True]


def test_a_run_past_its_time_limit_fails_and_resumes_with_more(project):
    project.write({"a": project.probe("a", time_limit=project.bed.shortest_time_limit, wait="completed")})
    assert "time limit" in project.up(ok=False)
    eventually(lambda: not project.is_alive("a"), "the worker to be stopped")
    project.finish("a")
    project.write({"a": project.probe("a", time_limit="1h", wait="completed")})
    project.up()
    assert project.events("finished")
    assert len({start["output"] for start in project.starts("a")}) == 1


def test_a_run_that_vanished_is_lost_and_is_not_submitted_again(project):
    project.write({"a": project.probe("a")})
    project.up()
    project.await_starts("a")
    project.bed.vanish()
    project.await_state("a", "lost")
    if project.bed.remembers_forgotten_jobs:
        project.refresh()
    project.write({"a": project.probe("a", wait="completed")})
    assert "is lost" in project.up(ok=False)
    assert len(project.starts("a")) == 1


@pytest.mark.core
def test_all_ranks_restart_together_after_a_failure_and_after_preemption(project):
    project.write({"a": project.probe("a", nodes=2, gpus_per_node=1, retries=2, queue="q")}, queues={"q": {"gpus": 2}})
    project.up()
    project.await_starts("a", 2)
    project.fail("a", rank=0)
    project.await_starts("a", 4)
    project.bed.preempt()
    starts = project.await_starts("a", 6)
    assert [sorted(start["rank"] for start in starts[at : at + 2]) for at in (0, 2, 4)] == [[0, 1]] * 3
    assert len({start["output"] for start in starts}) == 1 and all(start["resumed"] for start in starts[2:])
    project.finish("a")
    project.await_state("a", "completed")


@pytest.mark.core
def test_an_unreachable_scheduler_is_an_error_and_loses_no_job(project):
    project.write({"a": project.probe("a")})
    project.up()
    project.await_starts("a")
    with project.bed.unreachable():
        project.refresh(ok=False)
        project.destroy(ok=False)
        assert "Traceback" not in project.trainstack("status", ok=False)
    project.assert_no_changes()
    assert project.status()["a"]["state"] == "running" and len(project.starts("a")) == 1


def test_a_failure_s_reason_is_the_exception_and_its_line(project):
    (project.path / "src" / "train.py").write_text("def train(**stages):\n    raise KeyError(' '.join(stages))\n")
    run = {"code": "src", "function": "train:train", "launcher": "direct", "wait": "completed"}
    project.write({"a": run | {"params": {"warmup": 1, "main": 8, "cooldown": 1}}})
    reason = "rank 0 exited with code 1: KeyError: 'warmup main cooldown' (train.py, line 2)"
    assert reason in project.up(ok=False)
    assert reason in project.trainstack("status")
