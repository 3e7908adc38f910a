"""Gangs and queues, under Volcano or its stand-in."""

import subprocess

import pytest

from tests.harness.waiting import eventually

volcano = pytest.mark.targets("volcano")


@volcano
def test_the_llama_trains_as_a_gang_in_a_queue_of_the_same_plan(project):
    trainer = {"workload": "llama", "steps": 60, "device": "cpu"}
    run = {"trainer": trainer, "nodes": 2, "gpus_per_node": 1, "queue": "a child", "priority": 5, "wait": "completed"}
    run |= {"memory_per_node": "2048Mi", "time_limit": "1h", "kubernetes": {"network_topology": "soft"}}
    shares = {"weight": 3, "deserved": 2, "guaranteed": 1, "reclaimable": False, "priority": 2}
    queues = {
        "a child": {"gpus": 2, "cpus": 0.5, "kubernetes": shares | {"parent": "lab"}},
        "lab": {"gpus": 4, "kubernetes": {"deserved": 4, "guaranteed": 2}},
    }
    project.write({"llama": run}, queues=queues)
    assert "denied" not in project.preview()
    project.up()
    assert project.outputs()["runs"]["llama"]["metrics"]["loss"] < 3.5
    project.up("--refresh", "--expect-no-changes")
    project.destroy()
    assert project.bed.objects() == []


@volcano
@pytest.mark.core
def test_no_node_starts_until_the_whole_gang_fits(project, gpu_run):
    runs, queues = {"first": gpu_run("first")}, {"q": {"gpus": 2}}
    project.write(runs, queues=queues)
    project.up()
    project.await_starts("first")
    project.write(runs | {"gang": gpu_run("gang", gpus=2, nodes=2)}, queues=queues)
    project.up()
    project.await_reason("gang", "queue resource quota insufficient")
    assert len(project.bed.get("pods")) == 1
    project.finish("first")
    project.await_starts("gang", 2)


@volcano
@pytest.mark.core
def test_n_retries_are_n_restarts_and_the_last_failure_is_still_there_to_read(project):
    script = 'echo try >>/shared/tries; echo "try $TRAINSTACK_RESTART is over"; exit 125'
    project.write({"a": {"command": ["sh", "-c", script], "retries": 2, "wait": "completed"}})
    printed = project.up(ok=False)
    assert "exited with code 125" in printed and "try 2 is over" in printed
    assert (project.bed.shared / "tries").read_text() == "try\n" * 3
    assert "try 2 is over" in project.trainstack("logs", "a")


@pytest.mark.targets("kubeflow", "volcano")
def test_the_time_limit_is_not_retried(project):
    project.write({"a": project.probe("a", nodes=2, retries=2, time_limit="4s", wait="completed")})
    assert "reached its time limit" in project.up(ok=False)
    assert len(project.starts("a")) == 2


@volcano
def test_an_existing_queue_is_checked_at_preview_and_render_passes_strict_validation(project):
    platform = project.other_stack("platform")
    platform.write(queues={"lab": {"gpus": 4}, "team": {"gpus": 2, "kubernetes": {"name": "gpus", "parent": "lab"}}})
    platform.up()
    for queue, gpus, message in [
        ("gpus", 3, "can hold 2"),
        (platform.outputs()["queues"]["lab"]["name"], 1, "only a leaf"),
    ]:
        project.write({"a": project.probe("a", queue="q", gpus=gpus)}, queues={"q": {"existing": queue}})
        assert message in project.preview(ok=False)
    project.write({"a": project.probe("a", queue="q", gpus=1)}, queues={"q": {"existing": "gpus"}})
    project.up()
    project.await_starts("a")
    project.destroy()

    project.write({"a": project.probe("a", priority=1, time_limit="1h", kubernetes={"network_topology": "hard"})})
    rendered = project.trainstack("render", stderr=subprocess.PIPE)
    project.bed.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=rendered)
    platform.destroy()


@pytest.mark.targets("kubeflow")
def test_volcano_gang_schedules_a_train_job_in_its_own_queue(project, gpu_run):
    sections = {"queues": {"q": {"gpus": 2}}, "target": {"scheduler": "volcano"}}
    if "resourceClaimsPerNode" not in project.bed.kubectl("explain", "trainjob.spec.trainer"):
        project.write({"a": gpu_run("a")}, **sections)
        assert "Trainer is older than 2.4" in project.preview(ok=False)
        return
    runs = {"first": gpu_run("first", gpus=2, nodes=2)}
    project.write(runs, **sections)
    project.up()
    project.await_starts("first", 2)
    project.write(runs | {"gang": gpu_run("gang", gpus=2, nodes=2, priority=3, time_limit="1h")}, **sections)
    project.up("--policy-pack", "policy")
    project.await_reason("gang", "queue resource quota insufficient")
    assert not project.starts("gang")
    assert not any("activeDeadlineSeconds" in job["spec"] for job in project.bed.get("trainjobs"))
    project.fail("first")  # Its TrainJob stays, and must not keep the queue's GPUs.
    project.await_starts("gang", 2)
    assert project.status()["first"]["state"] == "failed"
    (group,) = eventually(lambda: project.bed.get("podgroups.scheduling.volcano.sh"))
    assert group["spec"]["queue"] == project.outputs()["queues"]["q"]["name"]
    project.destroy()
    assert project.bed.objects() == []
