"""The promises for each point of a sweep, and `max_parallel`."""

import pytest

from tests.harness.waiting import eventually


def sweep(project, values, **keys):
    return {"s": project.probe("${{ n }}", sweep={"n": list(values)}, **keys)}


def most_at_once(project):
    running = most = 0
    for event in project.events():
        running += 1 if event["event"] == "started" else -1
        most = max(most, running)
    return most


@pytest.mark.core
def test_max_parallel_holds_points_back_until_others_end(project):
    project.write(sweep(project, "abc", max_parallel=1))
    printed = project.up()
    is_left = "left for a later `pulumi up`, since the sweep's `max_parallel` is 1" in printed
    assert is_left != (project.bed.config()["target"]["kind"] in ("local", "slurm"))
    first = project.await_first_start(*"abc")
    project.await_reason("s/n=c" if first != "c" else "s/n=a", "max_parallel")
    project.assert_no_changes()

    project.write(sweep(project, "abc", max_parallel=1, wait="completed"))
    up = project.start_up("--parallel", "2")
    for name in "abc":
        project.finish(name)
    assert up.wait() == 0, project.up_log.read_text()
    assert sorted(start["name"] for start in project.starts(None)) == list("abc") and most_at_once(project) == 1
    assert [run["state"] for run in project.outputs()["runs"].values()] == ["completed"] * 3
    project.assert_no_changes()


def test_a_higher_limit_lets_more_start_and_restarts_nothing(project):
    project.write(sweep(project, "abc", max_parallel=1))
    project.up()
    project.await_starts(None)
    project.write(sweep(project, "abc", max_parallel=2))
    project.up()
    project.await_starts(None, 2)
    project.destroy()
    assert [event["event"] for event in project.events()] == ["started", "started", "stopped", "stopped"]
    assert project.bed.objects() == []


def test_a_sweep_that_is_killed_half_way_is_adopted_and_its_removal_starts_nothing(project):
    def write(values):
        runs = sweep(project, values, gpus=1, queue="q") | {"other": project.probe("other", gpus=1, queue="q")}
        project.write(runs, queues={"q": {"gpus": 1}})

    write("abcdef")
    up = project.start_up()
    eventually(project.bed.has_job, "the first job", pause=0.002)
    project.kill(up)
    project.up()
    (first,) = project.await_starts(None)
    assert sorted(run["state"] for run in project.status().values())[:6] == ["queued"] * 6

    gone = "f" if first["name"] != "f" else "e"
    write([value for value in "abcdefg" if value != gone])
    printed = project.preview()
    assert "s/n=g" in printed and f"s/n={gone}" in printed and "becomes a new run" not in printed
    project.destroy()
    assert [event["event"] for event in project.events()] == ["started", "stopped"] and project.bed.objects() == []
