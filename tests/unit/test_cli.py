import json
import sys

import pytest

from trainstack.cli.main import main


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    """Runs `trainstack` in a new project, and gives its exit code and all that it printed."""
    for name in ("BACKEND_URL", "CONFIG_PASSPHRASE", "CONFIG_PASSPHRASE_FILE", "CREDENTIALS_PATH"):
        monkeypatch.delenv(f"PULUMI_{name}", raising=False)
    monkeypatch.setenv("PULUMI_HOME", str(tmp_path))

    def run(*words):
        return main(words), "".join(capsys.readouterr())

    run("init", str(tmp_path / "trainstack"))
    monkeypatch.chdir(tmp_path / "trainstack")
    return run


def test_init_never_names_a_project_after_the_provider_and_overwrites_nothing(shell, tmp_path):
    assert "trainstack-experiments" in (tmp_path / "trainstack" / "Pulumi.yaml").read_text()
    code, printed = shell("init", ".")
    assert code == 1 and "not an empty folder" in printed


def test_env_keeps_the_users_passphrase_unless_it_is_empty(shell, monkeypatch, tmp_path):
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "mine")
    assert "PASSPHRASE" not in shell("env")[1]
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "")
    printed = shell("env")[1]
    assert "unset PULUMI_CONFIG_PASSPHRASE;" in printed and "export PULUMI_CONFIG_PASSPHRASE_FILE" in printed
    first = (tmp_path / "home" / "passphrase").read_text()
    shell("env")
    assert (tmp_path / "home" / "passphrase").read_text() == first


def test_env_honours_a_login_unless_the_project_has_state_already(shell, tmp_path):
    assert "BACKEND" not in shell("env")[1]
    (tmp_path / "credentials.json").write_text(json.dumps({"current": "file:///team"}))
    assert "export PULUMI_BACKEND_URL=file:///team;" in shell("env")[1]
    (tmp_path / "trainstack" / ".pulumi" / "stacks" / "p").mkdir(parents=True)
    (tmp_path / "trainstack" / ".pulumi" / "stacks" / "p" / "dev.json").touch()
    assert "BACKEND" not in shell("env")[1]


def test_render_needs_no_pulumi_and_suggests_names(shell, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert json.loads(shell("render", "--stack", "local")[1])["runs"]["llama"]["gpus"] == 2
    assert "Did you mean `llama`?" in shell("--stack", "local", "render", "lama")[1]
    assert "Did you mean `local`?" in shell("render", "-s", "locl")[1]


def test_install_pulumi_takes_the_first_on_path_that_is_new_enough(shell, monkeypatch, tmp_path):
    for folder, version in (("old", "v3.99.0"), ("new", "v3.200.1"), ("environment", None)):
        (tmp_path / folder).mkdir()
        if version:
            (tmp_path / folder / "pulumi").write_text(f"#!/bin/sh\necho {version}\n")
            (tmp_path / folder / "pulumi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'old'}:{tmp_path / 'new'}")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "environment" / "python"))
    assert "Pulumi 3.200.1" in shell("install-pulumi")[1]
    assert (tmp_path / "environment" / "pulumi").resolve() == tmp_path / "new" / "pulumi"
