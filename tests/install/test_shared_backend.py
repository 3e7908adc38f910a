"""Two checkouts of one project, with the state in a bucket."""

import re
import shutil

import pytest

from tests.harness.beds import BEDS
from tests.harness.project import PROBE, Project, isolated_environment
from tests.install.s3 import KEYS

GIT = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")


@pytest.fixture(params=["local", "volcengine"])
def scheduler(request, tmp_path):
    with BEDS[request.param](tmp_path) as bed:
        yield bed


def environment(folder, bed):
    absent = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(folder / "no-such-file"))
    return isolated_environment(folder) | bed.environment | KEYS | absent


@pytest.fixture
def first(scheduler, s3, tmp_path):
    project = Project(tmp_path / "vision", environment(tmp_path, scheduler), scheduler)
    project.command("trainstack", "init", "vision", cwd=tmp_path)
    settings = project.path / "Pulumi.yaml"
    settings.write_text(re.sub("backend:.*", f'backend: {{url: "{s3.backend(tmp_path.name)}"}}', settings.read_text()))
    (project.path / "src").mkdir()
    shutil.copy(PROBE, project.path / "src")
    project.command("pulumi", "stack", "init", project.stack)
    return project


def clone(first, folder):
    """A colleague's, with homes of their own. The local scheduler is in trainstack's, so that one is shared there."""
    for words in (("init", "--quiet"), ("add", "."), ("commit", "--quiet", "--message", "Train")):
        first.command(*GIT, *words)
    first.command(*GIT, "clone", "--quiet", ".", str(folder / "another name"))
    own = environment(folder, first.bed)
    if first.bed.config()["target"]["kind"] == "local":
        own["TRAINSTACK_HOME"] = first.environment["TRAINSTACK_HOME"]
    return Project(folder / "another name", own, first.bed)


def test_another_checkout_previews_watches_and_destroys(first, scheduler, s3, tmp_path):
    first.write({"a": first.probe("a", queue="q", gpus=1)}, queues={"q": {"gpus": 2}})
    first.pulumi("config", "set", "--secret", "--path", "runs.a.secrets.TOKEN", "swordfish")
    first.up()
    deployed = first.await_state("a", "running")
    first.await_starts("a")
    assert any(key.endswith("/vision/test.json") for key in s3.keys(tmp_path.name))

    second = clone(first, tmp_path / "colleague")
    assert not (first.path / ".pulumi").exists()
    shutil.rmtree(first.path)
    second.preview("--expect-no-changes")
    seen = second.status()["a"]
    assert (seen["id"], seen["state"], seen["output"]) == (deployed["id"], "running", deployed["output"])
    assert "hello from rank 0" in second.trainstack("logs", "a")
    assert re.search(r"^ok +backend +s3://state/", second.trainstack("doctor"), re.M)

    second.destroy()
    assert not second.is_alive("a") and len(second.starts("a")) == 1 and second.status() == {}
    assert scheduler.objects() == []


@pytest.mark.parametrize("scheduler", ["local"], indirect=True)
def test_doctor_names_wrong_keys_and_a_wrong_passphrase_without_showing_them(first):
    first.write({"a": {"command": ["true"]}})
    first.environment |= {"AWS_SECRET_ACCESS_KEY": "wrong-key", "PULUMI_CONFIG_PASSPHRASE": "wrong-words"}
    said = first.trainstack("doctor", ok=False)
    assert "2 checks failed: backend, passphrase." in said and "AWS_SECRET_ACCESS_KEY" in said
    assert "does not open this stack" in said and "wrong-" not in said
