"""Inline programs under Pulumi's Automation API, from a virtualenv that is not activated."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.project import PROBE, Project, isolated_environment

pytestmark = pytest.mark.targets("local")

DRIVER = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from pulumi import automation
from trainstack import TrainingRun

probe, shared = sys.argv[1:]
both_are_declaring = threading.Barrier(2, timeout=120)

def declare(name):
    TrainingRun(name, command=[sys.executable, probe, shared, name], launcher="direct")

def deploy(name):
    def program():
        declare(f"{name}-1")
        both_are_declaring.wait()
        declare(f"{name}-2")

    stack = automation.create_stack(name, "inline", program)
    return stack, sorted(stack.up().outputs["runs"].value)

with ThreadPoolExecutor(2) as pool:
    (left, left_runs), (_, right_runs) = pool.map(deploy, ["left", "right"])
assert (left_runs, right_runs) == (["left-1", "left-2"], ["right-1", "right-2"])

def crashing():
    declare("left-1")
    raise ValueError("half-way")

try:
    left.up(program=crashing)
except automation.InlineSourceRuntimeError as error:
    assert "half-way" in str(error)
else:
    sys.exit("The update did not fail.")
"""


def test_two_programs_at_once_and_one_that_crashes(bed, tmp_path):
    environment = isolated_environment(tmp_path) | {"PULUMI_BACKEND_URL": f"file://{tmp_path}"}
    folders = environment["PATH"].split(os.pathsep)
    (tools := tmp_path / "tools").mkdir()
    (tools / "pulumi").symlink_to(next(path for each in folders if (path := Path(each, "pulumi")).exists()))
    without_plugin = [each for each in folders if not Path(each, "pulumi-resource-trainstack").exists()]
    environment["PATH"] = os.pathsep.join([str(tools), *without_plugin])
    (folder := tmp_path / "no project").mkdir()
    user = Project(folder, environment, bed)

    user.command(sys.executable, "-c", DRIVER, str(PROBE), bed.shared_on_nodes)
    user.await_starts(None, 4)
    trainstack = str(Path(sys.executable).with_name("trainstack"))
    printed = user.command(
        trainstack, "status", "--json", "--stack", "organization/inline/left", stderr=subprocess.PIPE
    )
    assert {name: run["state"] for name, run in json.loads(printed).items()} == dict.fromkeys(
        ["left-1", "left-2"], "running"
    )
    assert user.events("stopped") == []
