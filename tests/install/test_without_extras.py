import json
import socket

import pytest

from tests.harness.local_bed import LocalBed
from tests.install.user import User, install

GPU = {"gpus": 1, "gpu_type": "A100"}


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("base") / "venv", wheel)


@pytest.fixture
def user(venv, tmp_path):
    made = User(tmp_path, venv)
    made.bring_pulumi()
    made.run("trainstack init vision; cd vision; pulumi stack init local")
    return made


def write(user, config):
    path = user.folder / "vision" / "stacks" / "Pulumi.local.yaml"
    salt = next(line for line in path.read_text().splitlines() if line.startswith("encryptionsalt"))
    path.write_text(f"{salt}\nconfig: {json.dumps(config)}\n")


def test_a_command_runs(user):
    write(user, {"runs": {"a": {"command": ["echo", "hello"], "wait": "completed"}}})
    with LocalBed(user.folder):
        user.run("trainstack doctor; pulumi up --yes --skip-preview --policy-pack policy", "vision")
    assert "hello" in user.run("trainstack logs a", "vision")


def test_training_here_asks_for_torch(user):
    assert 'extra "torch"' in user.run("trainstack doctor", "vision", ok=False)
    with LocalBed(user.folder):
        assert "this run needs torch" in user.run("pulumi up --yes --skip-preview", "vision", ok=False)


@pytest.mark.parametrize("kind", ["kubeflow", "volcano", "volcengine"])
def test_a_target_asks_for_its_extra(user, kind):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = {"endpoint": f"http://127.0.0.1:{deaf.getsockname()[1]}", "queue": "q"} if kind == "volcengine" else {}
        write(user, {"target": {"kind": kind, **place}, "runs": {"a": {"command": ["true"], "image": "i", **GPU}}})
        for command in ("trainstack doctor", "pulumi preview"):
            assert f'extra "{kind}"' in user.run(command, "vision", ok=False)


def test_install_pulumi_says_what_it_lacks(venv, tmp_path):
    user = User(tmp_path, venv)
    assert "trainstack install-pulumi" in user.run("trainstack doctor", ok=False)
    assert "py-rattler" in user.run("trainstack install-pulumi", ok=False)
