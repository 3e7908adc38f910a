"""What a newcomer does: `init`, then the commands that it prints."""

import json
import subprocess
import sys
from pathlib import Path

from tests.harness.local_bed import LocalBed
from tests.harness.project import isolated_environment

REPOSITORY = Path(__file__).parents[2]


def test_a_new_projects_first_up_trains_the_llama(tmp_path):
    environment = isolated_environment(tmp_path) | {"PATH": "/usr/bin:/bin"}
    del environment["PULUMI_CONFIG_PASSPHRASE"]
    options = {"cwd": tmp_path, "env": environment, "text": True, "capture_output": True}
    made = subprocess.run([Path(sys.executable).with_name("trainstack"), "init", "first try"], **options)
    steps = [line.strip() for line in made.stdout.splitlines() if line.startswith("  ")]
    assert steps[-1].startswith("pulumi up --policy-pack policy")
    script = "\n".join(steps) + " --yes\ntrainstack logs llama --node 1\npulumi stack output --json runs >../runs.json"
    with LocalBed(tmp_path):
        done = subprocess.run(["sh", "-ec", script], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "running: step" in done.stdout and "warning" not in done.stdout

    run = json.loads((tmp_path / "runs.json").read_text())["llama"]
    assert (run["state"], run["gpus"], run["metrics"]["step"]) == ("completed", 2, 200)
    assert run["metrics"]["loss"] < 3  # Guessing among 256 bytes gives 5.5.
    assert list(Path(run["checkpoint"]).glob("*.distcp"))
    passphrase = tmp_path / "home" / "passphrase"
    assert len(passphrase.read_text()) > 40 and passphrase.stat().st_mode & 0o077 == 0


def test_a_new_project_is_laid_out_like_this_repository(tmp_path):
    subprocess.run([Path(sys.executable).with_name("trainstack"), "init", tmp_path / "experiments"], check=True)
    made = [path for path in (tmp_path / "experiments").glob("*/**/*") if path.is_file()]
    assert len(made) >= 3
    for path in made:
        assert path.read_text() == (REPOSITORY / path.relative_to(tmp_path / "experiments")).read_text()
