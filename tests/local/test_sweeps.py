import json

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
