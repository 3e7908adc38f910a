"""`pulumi preview` of the local example against that of an empty Python program."""

import sys
import tempfile
from pathlib import Path

from benchmarks.comparing import compare, medians
from tests.harness.project import Project, isolated_environment


def new_project(folder: Path, name: str) -> Project:
    project = Project(folder / name, isolated_environment(folder), bed=None, stack="local")
    project.create()
    return project


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        empty, one = new_project(Path(folder), "empty"), new_project(Path(folder), "one")
        empty.write_program("")
        seconds = medians({"an empty program": empty.preview, "one run": one.preview}, rounds=11)
    return compare(seconds, "one run", "an empty program", 1.7)


if __name__ == "__main__":
    sys.exit(not main())
