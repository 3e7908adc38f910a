import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.targets("local")

PROGRAM = """
import pulumi
from trainstack import Sweep, TrainingRun

def train(x):
    return {"loss": 10 / x}

keys = {"function": train, "params": {"x": "${{ x }}"}, "launcher": "none"}
sweep = Sweep("s", **keys, sweep={"x": range(XS, 3)}, wait="completed")
last = TrainingRun("last", command=["ls", "${{ runs.s.output }}"], after=[sweep], wait="completed")
pulumi.export("loss", sweep.runs["s/x=2"].metrics["loss"])
"""


def test_the_sweep_component_shares_one_wait_and_names_the_points_that_failed(project):
    project.write()
    project.write_program(PROGRAM.replace("XS", "1"))
    project.up()
    outputs = project.outputs()
    assert (outputs["loss"], outputs["runs"]["s/x=1"]["metrics"]["loss"]) == (5, 10)
    assert sum(each["type"] == "trainstack:index:Wait" for each in project.resources()) == 2
    project.write_program(PROGRAM.replace("XS", "0"))
    assert "`s/x=0` failed" in project.up(ok=False)
    assert "is a sweep" in project.trainstack("logs", "s", ok=False)


def test_a_changed_run_stops_what_depends_on_it_and_a_frozen_one_does_not(project):
    def write(*args, **keys):
        project.write(
            {"a": project.probe("a", *args, **keys), "b": project.probe("b", "${{ runs.a.output }}", after="a")}
        )

    project.finish("a")
    write()
    project.up()
    project.await_starts("b")
    write("changed", frozen=True)
    project.up()
    assert [event["event"] for event in project.events(name="b")] == ["started"]
    write("changed")
    assert "after.a" in project.preview()
    project.up()
    assert project.await_starts("b", 2)[1]["args"] == [project.starts("a")[1]["output"]]


def test_preview_ends_with_the_plan_and_policies_count_each_point_once(project):
    run = {"trainer": {"workload": "llama", "seed": "${{ n }}"}, "gpus": 1, "queue": "q", "time_limit": "90m"}
    project.write({"s": run | {"sweep": {"n": list(range(10))}}}, queues={"q": {"gpus": 2, "price_per_gpu_hour": 2}})
    (project.path / "limits.json").write_text(json.dumps({"gpu-hours": {"max_gpu_hours_per_stack": 15}}))
    printed = project.preview("--policy-pack", "policy", "--policy-pack-config", "limits.json")
    for line in project.trainstack("plan").splitlines():
        assert line in printed
    assert "10 runs on 10 GPUs; at most 2 at once; 15 GPU-hours" in printed and "cost 30.00" in printed
    point = json.loads(project.trainstack("plan", "--json"))["runs"]["s/n=3"]
    assert (point["queue_share"], point["cost"], point["tokens"]) == (0.5, 3, 100 * 8 * 128)


def test_a_changed_head_frees_the_queue_of_every_run_behind_it(project):
    def write(head):
        runs = {"a": project.probe(head), "b": project.probe("b", after="a"), "c": project.probe("c", after="b")}
        project.write(runs, queues={"q": {"gpus": 1}}, defaults={"queue": "q", "gpus": 1})

    for name in ("a", "b", "new"):
        project.finish(name)
    write("a")
    project.up()
    project.await_starts("c")
    write("new")
    project.up()
    project.await_starts("c", 2)
    assert [event["name"] for event in project.events("started")] == ["a", "b", "c", "new", "b", "c"]


def test_gates_without_a_slot_open_in_any_order_and_wait_sees_their_runs(project):
    values = {"sweep": {"x": ["1", "2", "3", "a,b"]}}
    follower = project.probe("e${{ x }}", "${{ runs.t/x=${{ x }}.output }}", after="t/x=${{ x }}")
    project.write({"t": project.probe("t${{ x }}") | values, "e": follower | values})
    up = project.start_up("--parallel", "3")
    project.await_starts(None, 4)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(project.trainstack, "wait", 'e/x="a,b"', "--timeout", "2m")
        project.finish("ea,b")
        project.finish("ta,b")
        assert "completed" in waiting.result()
    assert project.starts("ea,b")[0]["args"] == [project.starts("ta,b")[0]["output"]] and not project.starts("e1")
    os.killpg(up.pid, signal.SIGINT)
    assert up.wait(60) != 0


def test_a_large_sweep_is_one_resource_whose_preview_fits_a_screen(project):
    def write(values, **keys):
        run = project.probe("${{ n }}", sweep={"n": values}, gpus=1, queue="q", image="python:latest", **keys)
        project.write({"s": run}, queues={"q": {"gpus": 1}})

    write(list(range(40)), protect=True)
    (project.path / "limits.json").write_text("{}")
    printed = project.up("--policy-pack", "policy", "--policy-pack-config", "limits.json", ok=False)
    assert printed.count("floats") == 1 and project.bed.objects() == []
    project.up()
    assert len(project.resources()) < 10 and len(project.outputs()["runs"]) == 40
    assert project.await_starts(None)[0]["name"] == "0" and len(project.bed.processes()) < 8

    write(list(range(1, 41)), protect=True)
    assert "would replace or delete `s/n=0`" in project.up(ok=False) and project.is_alive("0")
    write(list(range(42)), retries=1)
    printed = project.preview()
    assert "2 points to add: `s/n=40`, `s/n=41`" in printed and "and 37 more: retries: 0 => 1" in printed
    assert len([line for line in printed.splitlines() if not line.startswith("@")]) < 40, printed


def test_one_points_result_can_be_used_while_another_runs(project):
    program = f"""
import pulumi
from trainstack import Sweep, TrainingRun

keys = {project.probe("${{ n }}")!r}
points = Sweep("s", sweep={{"n": ["done", "slow"]}}, **keys).runs
pulumi.export("slow", points["s/n=slow"].state)
"""
    user = 'TrainingRun("user", command=["echo", points["s/n={}"].metrics.apply(str)])'
    project.finish("done")
    project.write()
    project.write_program(program)
    project.up()
    project.await_state("s/n=done", "completed")
    project.refresh()
    project.write_program(program + user.format("slow"))
    assert "result of run `s/n=slow`, which has not completed" in project.preview(ok=False)
    project.write_program(program + user.format("done"))
    project.preview()


def test_many_points_with_resources_of_their_own_get_a_warning(project):
    first = {"command": ["echo", "${{ n }}"], "sweep": {"n": [1, 2, 3]}}
    project.write({"first": first, "second": first | {"after": "first/n=${{ n }}"}})
    project.write_program(
        "import trainstack.components.pipeline\n"
        "trainstack.components.pipeline.PRACTICAL_SEPARATE_POINTS = 2\n"
        "trainstack.declare_stack()\n"
    )
    printed = project.preview()
    assert "runs.first: each" not in printed
    assert "runs.second: each of its 3 points has resources of its own, since they wait for different runs" in printed
