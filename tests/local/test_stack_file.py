"""The stack file as Pulumi really reads it."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.targets("local")


def write(project, text):
    salt = project.stack_file.read_text().splitlines()[0]
    project.stack_file.write_text(f"{salt}\n{text}")


def test_a_wrong_file_gives_every_error_at_once_and_creates_nothing(project):
    write(
        project,
        """
config:
  qeues: {}
  runs:
    good: {command: [sleep, 1]}
    a: {script: missing.py, time_limit: 90, gpu: 2, queue: q}
    b: {trainer: {workload: llama, step: 3}, args: [2026-01-01], secrets: {TOKEN: plain}}
    c: {command: [env], secrets: {TOKEN: plain}}
""",
    )
    printed = project.up(ok=False)
    assert "stacks/Pulumi.test.yaml has 7 errors" in printed and "Traceback" not in printed
    for path in ("qeues", "a.script", "a.time_limit = 90", "a.gpu", "a.queue", "b.trainer.step", "b.args[0]"):
        assert path in printed
    # Pulumi notes every plugin that it has started.
    assert {each["type"] for each in project.resources()} == {"pulumi:pulumi:Stack", "pulumi:providers:trainstack"}
    assert project.bed.objects() == []


def test_render_reads_the_file_as_pulumi_does(project):
    write(
        project,
        """
config:
  defaults: &shared {launcher: direct, suspend: true}
  runs:
    a:
      <<: *shared
      command: [echo, 1e-4, 1e-7, 1e6, 3.10, 010, 0x10, 1_000, 1.0, -0.5, yes, True, 12:00:00, "007"]
      timeLimit: 12:00:00
      env: {N: 5, EMPTY: "", UNSET: }
""",
    )
    rendered = json.loads(project.trainstack("render", stderr=subprocess.PIPE))["runs"]["a"]
    assert "Pulumi reads 3.10 as the number 3.1" in project.up()
    assert rendered["id"] == project.outputs()["runs"]["a"]["id"]
    assert rendered["scheduling"]["time_limit"] == "12h"
    assert rendered["manifest"]["entry"]["argv"][1:5] == ["0.0001", "1e-07", "1000000", "3.1"]


def test_secrets_are_refused_outside_secrets_and_under_an_empty_passphrase(project):
    project.environment["PULUMI_CONFIG_PASSPHRASE"] = ""
    weak = project.other_stack("weak")
    weak.write({"a": weak.probe("a")})
    for key in ("secrets", "env"):
        weak.pulumi("config", "set", "--secret", "--path", f"runs.a.{key}.{key.upper()}_TOKEN", "abcdef")
    printed = weak.preview(ok=False)
    assert "passphrase is empty" in printed and "Move it to `secrets`" in printed


def test_neither_the_program_nor_the_provider_imports_torch(project, tmp_path):
    (tmp_path / "trap").mkdir()
    (tmp_path / "trap" / "torch.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    project.environment["PYTHONPATH"] = str(tmp_path / "trap")
    project.write({"a": {"trainer": "llama", "wait": "completed"}})
    project.preview()
    assert not (tmp_path / "sprung").exists()
    subprocess.run([sys.executable, "-c", "import torch"], env=project.environment, check=True)
    assert (tmp_path / "sprung").exists()


def test_doctor_tries_the_passphrase_on_the_state_if_the_file_has_lost_its_salt(project):
    project.write({"a": {"command": "true"}})
    project.up()
    project.stack_file.write_text(
        "config: {runs: {a: {command: 'true', env: {COMMIT: 1234e56}, secrets: [{name: T, value: {secure: a}}]}}}"
    )
    project.environment["PULUMI_CONFIG_PASSPHRASE"] = "another"
    said = project.trainstack("doctor", ok=False)
    assert "does not open this stack" in said and "Pulumi reads 1234e56" in said and "in the clear" not in said
