"""`install-pulumi`: puts the real Pulumi CLI beside this environment's Python."""

import os
import re
import shutil
import subprocess
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from trainstack.common.errors import TrainstackError

OLDEST = (3, 125, 0)
_PACKAGES = ["pulumi-core", "pulumi-sdk-python"]  # The CLI, and its Python language host.


def install_pulumi(arguments: Namespace) -> None:
    link = Path(sys.executable).with_name("pulumi")
    candidates = [link, *(Path(folder, "pulumi") for folder in os.get_exec_path())]
    program = next((path for path in candidates if pulumi_version(path) >= OLDEST), None) or _from_conda_forge()
    if program != link:
        link.unlink(missing_ok=True)
        link.symlink_to(program.absolute())
    print(f"Pulumi {dotted(pulumi_version(link))} is at {link}")


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def pulumi_version(program: Path) -> tuple[int, ...]:
    """The version that the program prints, or () if it cannot be run or prints none."""
    if not shutil.which(program):
        return ()
    quiet = os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"}
    printed = subprocess.run([program, "version"], env=quiet, capture_output=True, text=True, check=False).stdout
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", printed)
    return tuple(map(int, found.groups())) if found else ()


def _from_conda_forge() -> Path:
    fix = "Install Pulumi 3.125 or later yourself, and put it on PATH."
    if not find_spec("rattler"):
        raise TrainstackError(f"{fix} Or `pip install py-rattler`, and this command fetches it.")
    prefix = Path(sys.prefix, "share", "trainstack", "pulumi")
    # Both are static programs, and need none of the dependencies that their packages declare.
    wanted = [f"{name}=={dotted(OLDEST)}" for name in _PACKAGES]
    command = [sys.executable, "-P", "-m", "trainstack.cli.conda", "--no-deps", str(prefix), *wanted]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip() or f"exit code {done.returncode}"
        raise TrainstackError(f"Pulumi could not be fetched from conda-forge: {cause}. {fix}")
    return prefix / "bin" / "pulumi"
