"""The Python API as a user's type checker sees it: strict mypy, without pydantic's plugin."""

import re
import subprocess
import sys
from pathlib import Path

from docs import typed_dicts

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests/fixtures/typed_program.py"
# The skipped modules are in no signature that the program uses, and reading them would take most of the time.
CONFIG = f"""
[mypy]
strict = True
follow_imports = silent
cache_dir = /dev/null
mypy_path = {ROOT / "components"}

[mypy-google.*,grpc.*,opentelemetry.*,yaml.*,pulumi.runtime.*,pulumi.automation.*,pulumi.provider.*,pulumi.dynamic.*]
follow_imports = skip
follow_imports_for_stubs = True

[mypy-pydantic.v1.*,pydantic.deprecated.*,pathspec.*,trainstack_trainer.*,trainstack.targets.*,trainstack.provider.*]
follow_imports = skip
"""


def test_the_generated_types_are_current():
    assert [path.name for path, text in typed_dicts.modules().items() if path.read_text() != text] == [], "make docs"


def test_mypy_accepts_the_documented_forms_and_finds_each_mistake(tmp_path):
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--config-file", "mypy.ini", str(PROGRAM)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    refused = {int(number) for number in re.findall(r"typed_program\.py:(\d+): error:", result.stdout)}
    marked = {number for number, line in enumerate(PROGRAM.read_text().splitlines(), 1) if line.endswith("  # error")}
    assert refused == marked, result.stdout + result.stderr
