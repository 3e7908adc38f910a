"""The components in a user's own program."""

import json
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.targets("local")

PREAMBLE = """
import json, math, pulumi
from trainstack import Queue, RunSpec, Storage, TrainingRun

SHARED = {shared!r}

def probe(name, **keys):
    return TrainingRun(name, code="src", script="probe.py", launcher="direct", args=[SHARED, name], **keys)
"""


def write(project, body):
    project.write()
    project.write_program(PREAMBLE.format(shared=project.bed.shared_on_nodes) + textwrap.dedent(body))


def test_functions_outputs_and_options(project):
    write(
        project,
        """
        SCALE = 2

        def train(rate, data):
            return {"loss": math.sqrt(rate) * SCALE, "files": len(__import__("os").listdir(data))}

        def evaluate(loss, folder):
            with open(f"{folder}/seen.json", "w") as seen:
                json.dump([loss, __import__("os").environ["TOKEN"][::-1]], seen)
            return {"config": {"token": __import__("os").environ["TOKEN"]}}

        queue = Queue("research", gpus=2)
        data = Storage("data", kind="host", path=pulumi.Output.from_input("src"))
        base = RunSpec(function=train, launcher="direct", wait="completed")
        first = TrainingRun("first", base, params={"rate": 0.25, "data": "${{ storage.data }}"},
                            queue=queue, gpus=1, mounts=[data])
        TrainingRun("second", base, function=evaluate, params={"loss": first.metrics["loss"], "folder": SHARED},
                    secrets={"TOKEN": pulumi.Output.secret("abcdef")}, opts=pulumi.ResourceOptions(depends_on=[first]))
        pulumi.export("loss", first.metrics["loss"])
        """,
    )
    project.preview()
    project.up()
    assert json.loads((project.bed.shared / "seen.json").read_text()) == [1.0, "fedcba"]
    outputs = project.outputs()
    assert outputs["loss"] == 1 and outputs["runs"]["first"]["metrics"]["files"] == 1
    assert "abcdef" not in Path(outputs["runs"]["second"]["output"], "metrics.jsonl").read_text()
    project.preview("--expect-no-changes")


def test_a_run_survives_a_crashing_program_and_a_move_to_another_parent(project):
    write(project, 'probe("a"); probe("b")')
    project.up()
    project.await_starts(None, 2)
    write(project, 'probe("a"); raise ValueError("half-way")')
    assert "half-way" in project.up(ok=False)
    write(
        project,
        """
        probe("a")
        from pulumi.runtime.sync_await import _sync_await
        import asyncio
        _sync_await(asyncio.sleep(0.5))  # As a blocking invoke does.
        group = pulumi.ComponentResource("my:index:Group", "group")
        probe("b", opts=pulumi.ResourceOptions(parent=group))
        """,
    )
    project.up()
    assert [event["event"] for event in project.events()] == ["started", "started"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('probe("a", nodes=0, time_limt="1h")', "Did you mean `time_limit`?"),
        ('probe("a", env={"A": pulumi.Output.secret("abcdef")})', "Pass it in `secrets`"),
        ('probe("a", suspend=True).id.apply(lambda _: probe("b"))', "inside `apply`"),
    ],
)
def test_mistakes_are_reported_without_a_traceback(project, body, message):
    write(project, body)
    printed = project.preview(ok=False)
    assert message in printed and "Traceback" not in printed and "abcdef" not in printed
