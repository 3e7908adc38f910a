"""A stranger's shell: an environment of its own, with nothing of this checkout on PATH."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.harness.project import isolated_environment

REPOSITORY = Path(__file__).parents[2]
TOOLS = Path(sys.executable).parent


def uv(*words):
    done = subprocess.run([TOOLS / "uv", "--quiet", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def install(folder, requirement):
    """In the locked versions, which uv's cache has already."""
    uv("venv", "--python", os.path.realpath(sys.executable), folder)
    uv("pip", "install", "--python", folder, "--constraint", REPOSITORY / "requirements.lock", requirement)
    return folder


def install_unlocked(folder, wheel, extras, resolution):
    """With the `highest` versions that the index has, or the lowest that we allow of what we name (`lowest-direct`)."""
    uv("venv", "--python", os.path.realpath(sys.executable), folder)
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    named = [*project["dependencies"], *(each for extra in extras for each in project["optional-dependencies"][extra])]
    uv("pip", "install", "--python", folder, "--resolution", resolution, f"{wheel}[{','.join(extras)}]", *named)
    return folder


class User:
    def __init__(self, folder, venv):
        self.folder, self.venv = folder, venv
        dropped = ("PULUMI_CONFIG_PASSPHRASE", "PYTHONPATH", "VIRTUAL_ENV")
        self.environment = {name: value for name, value in isolated_environment(folder).items() if name not in dropped}
        self.environment["PATH"] = "/usr/bin:/bin"

    def bring_pulumi(self):
        """As a user who has it on PATH already."""
        program = shutil.which("pulumi", path=isolated_environment(self.folder)["PATH"])
        self.environment["PATH"] += os.pathsep + os.path.dirname(os.path.realpath(program))

    def run(self, script, cwd=".", ok=True):
        """The lines, after `trainstack env`."""
        lines = ["sh", "-ec", f'eval "$("$0" env)"\n{script}', self.venv / "bin" / "trainstack"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
        done = subprocess.run(lines, cwd=self.folder / cwd, env=self.environment, **options)
        assert (done.returncode == 0) == ok and "Traceback" not in done.stdout, done.stdout
        return done.stdout
