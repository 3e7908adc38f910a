"""Promise 10: text stays text, and secrets stay secret."""

import contextlib

import psutil
import pytest

AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "$HOME $$ $(id) `id` ${local_rank}",
    "a\nb",
    "",
    "100%j",
    "\\n",
    "训练",
    "{{x}}",
]
NAME = 'Über run: "1" :: 训练/$(id)'
SECRET = "hunter2-$ecret-9f8e7d"


@pytest.mark.core
def test_text_arrives_byte_for_byte(project):
    env = {f"TEXT_{index}": text for index, text in enumerate(AWKWARD)}
    placeholders = ["${{ output }}/x", "${{node_rank}} of ${{ num_nodes }}", "${{ '${{' }} output }}"]
    project.finish("a")
    project.write({NAME: project.probe("a", *AWKWARD, *placeholders, env=env, wait="completed")})
    project.up()
    (start,) = project.starts("a")
    assert start["args"] == [*AWKWARD, f"{start['output']}/x", "0 of 1", "${{ output }}"]
    assert {key: value for key, value in start["env"].items() if not key.startswith("CUDA")} == env
    assert project.status()[NAME]["output"] == project.outputs()["runs"][NAME]["output"] == start["output"]


@pytest.mark.core
def test_secrets_reach_the_workers_and_nothing_else(project, tmp_path):
    project.write({"a": project.probe("a")})
    set_secret = ("config", "set", "--secret", "--path", "runs.a.secrets.PROBE_TOKEN")
    project.pulumi(*set_secret, SECRET)
    printed = project.preview("--diff") + project.preview("--json") + project.up("--diff")
    assert project.await_starts("a")[0]["token"] == SECRET[::-1]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            printed += " ".join(process.cmdline())
    log = project.trainstack("logs", "a")
    assert "token [secret]" in log
    assert SECRET not in printed + log + project.trainstack("render") + project.pulumi("stack", "export")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []

    project.pulumi(*set_secret, "another-value")
    assert "another-value" not in project.up("--diff")
    assert [event["event"] for event in project.events()] == ["started"]
