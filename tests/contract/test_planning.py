"""Promises 1, 2, 8 and 9: what a preview shows, and that an unchanged stack stays put."""

import shutil
from pathlib import Path

import pytest

import trainstack
import trainstack_trainer


@pytest.mark.core
def test_preview_changes_nothing_and_shows_changes_in_the_users_terms(project):
    def runs(lr):
        training = {"trainer": {"workload": "mlp", "lr": lr}, "suspend": True}
        return {"a": project.probe("a", queue="q"), "mlp": training}

    project.write(runs(3e-4), queues={"q": {"gpus": 2}})
    project.preview()
    assert project.bed.objects() == [] and project.resources() == [] and list(project.bed.shared.iterdir()) == []

    project.up()
    project.await_starts("a")
    before = project.bed.objects(), project.state_file.read_text()
    project.write(runs(1e-4), queues={"q": {"gpus": 2}})
    project.edit_code(2)
    shown = project.preview("--diff")
    assert "lr: 0.0003 => 0.0001" in shown
    assert "probe.py changed" in shown
    assert shown.count("will be stopped") == 1
    assert (project.bed.objects(), project.state_file.read_text()) == before
    assert project.is_alive("a") and len(project.starts("a")) == 1


@pytest.mark.core
def test_an_unchanged_stack_is_a_no_op(project, tmp_path):
    keys = {"queue": "q", "gpus": 1, "cpus_per_node": 0.1, "memory_per_node": "1024Mi", "env": {"TEXT": ""}}
    project.write({name: project.probe(name, **keys) for name in "ab"}, queues={"q": {"gpus": 1}})
    project.up()
    first = project.await_starts(None)[0]["name"]
    project.await_state(first, "running")
    project.assert_no_changes()
    assert sorted(run["state"] for run in project.status().values()) == ["queued", "running"]

    project.finish("a")
    project.finish("b")
    project.trainstack("wait")
    project.refresh()
    project.assert_no_changes()
    assert project.outputs()["runs"]["a"]["metrics"] == {"step": 3, "loss": 0.25}

    project.bed.forget()
    if project.bed.remembers_forgotten_jobs:
        project.refresh()
    elsewhere = project.other_checkout(tmp_path / "another checkout")
    elsewhere.environment["PYTHONPATH"] = str(upgraded_trainstack(tmp_path / "upgrade"))
    elsewhere.assert_no_changes()
    assert {run["state"] for run in elsewhere.status().values()} == {"completed"}
    project.up("--refresh")
    project.trainstack("wait")
    assert len(project.starts(None)) == 2


def upgraded_trainstack(folder):
    """A release with another launcher, which is told something new."""
    for package in (trainstack, trainstack_trainer):
        shutil.copytree(Path(package.__file__).parent, folder / package.__name__)
    with (folder / "trainstack_trainer" / "node" / "launcher.py").open("a") as launcher:
        launcher.write("# A later release.\n")
    with (folder / "trainstack" / "planning" / "manifest_format.py").open("a") as manifest:
        manifest.write("STOP_GRACE_SECONDS += 1\n")
    return folder


@pytest.mark.core
def test_a_run_that_can_never_start_is_refused_with_the_numbers(project):
    project.write({"big": project.probe("big", queue="q", nodes=2, gpus_per_node=2)}, queues={"q": {"gpus": 3}})
    refusal = project.preview(ok=False)
    assert "runs.big" in refusal and "4 GPUs (2 nodes x 2)" in refusal and "holds 3" in refusal
    project.up(ok=False)
    assert project.bed.objects() == []


@pytest.mark.core
def test_a_waiting_run_says_why_and_later_runs_the_code_that_was_planned(project):
    queues = {"q": {"gpus": 2}}
    runs = {"first": project.probe("first", queue="q", gpus=2)}
    project.write(runs, queues=queues)
    project.up()
    project.await_starts("first")
    project.write(runs | {"second": project.probe("second", queue="q", gpus=1)}, queues=queues)
    project.up()
    project.await_reason("second", "gpu")
    assert project.status()["second"]["state"] == "queued" and not project.starts("second")

    shutil.rmtree(project.path / "src")
    project.finish("first")
    assert project.await_starts("second")[0]["version"] == 1
