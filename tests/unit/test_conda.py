"""Fetching Pulumi, with a stand-in for a rattler that crashes whenever the interpreter shuts down."""

import sys

import pytest

from trainstack.cli.install import _from_conda_forge
from trainstack.common.errors import TrainstackError

RATTLER = """
import atexit, os, pathlib, types
atexit.register(os.abort)
Platform = types.SimpleNamespace(current=lambda: "linux-64")

class Gateway:
    async def query(self, channels, platforms, specs, recursive):
        names = [types.SimpleNamespace(normalized=spec.partition("=")[0]) for spec in specs]
        return [[types.SimpleNamespace(name=name, build_number=build) for build in BUILDS for name in names]]

async def install(records, prefix, show_progress):
    pathlib.Path(prefix, "bin").mkdir(parents=True)
    pathlib.Path(prefix, "bin", "pulumi").write_text(str([record.build_number for record in records]))
"""


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    def with_builds(*builds):
        (tmp_path / "rattler.py").write_text(f"{RATTLER}\nBUILDS = {builds}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        return _from_conda_forge()

    return with_builds


def test_the_newest_builds_are_installed_whatever_happens_at_shutdown(fetch):
    assert fetch(0, 2, 1).read_text() == "[2, 2]"


def test_a_platform_without_a_build_is_named(fetch):
    with pytest.raises(TrainstackError, match=r"has no build for linux-64\. Install Pulumi"):
        fetch()
