"""Metrics reach `status`, the outputs and the report, without secrets, and a run that starts over is flagged."""

import json

import pytest

SECRET = "hunter2-of-metrics"
FORGETFUL = """\
import os, pathlib, sys
from trainstack_trainer import report

for step in range(1, 6):
    report(step=step, loss=1 / step)
token = os.environ["TOKEN"]
report(checkpoint=f"s3://me:{token}@bucket/\\udcff", weights=[0.5] * 60_000, **{f"{token}\\x1b[2J": 1})
tried = pathlib.Path(os.environ["TRAINSTACK_OUTPUT"], "tried")
if not tried.exists():
    tried.touch()
    sys.exit(1)
"""


def test_a_run_that_starts_over_is_flagged_and_its_metrics_hold_no_secret(project):
    (project.path / "src" / "forgetful.py").write_text(FORGETFUL)
    project.write({"a": {"code": "src", "script": "forgetful.py", "launcher": "direct", "retries": 1}})
    project.pulumi("config", "set", "--secret", "--path", "runs.a.secrets.TOKEN", SECRET)
    project.up()
    status = project.await_state("a", "completed")
    assert status["metrics"] == {"step": 5, "loss": 0.2, "[secret]\\x1b[2J": 1}
    assert status["checkpoint"] == "s3://me:[secret]@bucket/\\udcff"
    assert status["started_over_after"] == 5 and "`resume`" in status["warning"]
    assert "began from zero again after step 5" in project.trainstack("status")
    project.refresh()
    project.up()
    assert project.outputs()["runs"]["a"]["metrics"] == status["metrics"]
    assert SECRET not in project.state_file.read_text()


@pytest.mark.targets("local")
def test_another_goal_picks_another_best_point_and_restarts_nothing(project):
    def best_with(**goal):
        line = json.dumps({"step": 1, "loss": 1, "val_loss": "N", "score": "N"}).replace('"N"', "${{ n }}")
        command = ["sh", "-c", f"echo '{line}' >> \"$TRAINSTACK_METRICS\""]
        project.write({"s": {"command": command, "sweep": {"n": [0, 1]}, "metrics": goal}})
        project.up()
        project.trainstack("wait")
        project.trainstack("report")
        page = (project.path / "report-test.html").read_text()
        return page.partition("Best point: <strong>")[2].partition("<")[0]

    def records():
        return {path: path.read_text() for path in project.bed.shared.rglob("node-0.json")}

    assert best_with() == "s/n=0"
    before = records()
    assert best_with(maximize="score") == "s/n=1"
    assert records() == before and len(before) == 2


def test_the_last_node_s_lines_give_the_progress_and_the_curve(project):
    line = " [2026-01-01 00:00:00] iteration $step/ 3 | consumed samples: 8 | lm loss: $step.500000E+00 |"
    script = f'test "$TRAINSTACK_NODE_RANK" = 0 || for step in 1 2 3; do echo "{line}"; done'
    project.write({"a": {"command": ["sh", "-c", script], "nodes": 2}})
    project.up()
    project.await_state("a", "completed")
    assert "step 3/3, loss 3.5" in project.trainstack("status")
    project.trainstack("report")
    assert 'class="curve c0"' in (project.path / "report-test.html").read_text()
