import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from trainstack_trainer.node import records, stored_metrics


class Run:
    """A run whose nodes are real launchers on this machine."""

    def __init__(self, folder):
        self.folder = folder
        self.output = folder / "out 'put' $HOME"
        self.scratch = folder / "tmp $$ 'dir'"
        self.scratch.mkdir()
        self.command = [sys.executable, "-m", "trainstack_trainer.node"]
        self.processes = []
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.manifest = {
            "format": 1,
            "run": "a run's name",
            "fingerprint": "abc123",
            "launcher": "none",
            "output": str(self.output),
            "python": sys.executable,
            "variables": {"node_rank": "T_RANK", "master_addr": "T_ADDR", "master_port": "T_PORT", "restart": "T_TRY"},
        }

    def set(self, **keys):
        self.manifest.update(keys)
        return self

    def script(self, source, **keys):
        path = self.folder / "train.py"
        path.write_text("import json, os, signal, subprocess, sys, time\n" + textwrap.dedent(source))
        return self.set(entry={"kind": "script", "path": str(path)}, **keys)

    def shell(self, line, **keys):
        return self.set(**{"entry": {"kind": "command", "argv": ["/bin/sh", "-c", line]}, **keys})

    def start(self, node=0, env=None, **options):
        path = self.folder / f"manifest-{len(self.processes)}.json"
        path.write_text(json.dumps(self.manifest))
        given = {"T_RANK": str(node), "T_ADDR": "127.0.0.1", "T_PORT": str(self.port), "TMPDIR": str(self.scratch)}
        merged = {**os.environ, "OMP_NUM_THREADS": None, **given, **(env or {})}
        options = {"stdout": subprocess.DEVNULL, "cwd": self.folder, **options}
        variables = {name: value for name, value in merged.items() if value is not None}
        self.processes.append(subprocess.Popen([*self.command, str(path)], env=variables, **options))
        return self.processes[-1]

    def finish(self, node=0, env=None):
        process = self.start(node, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.stdout, self.stderr = process.communicate()
        assert "Traceback" not in self.stderr
        return process.returncode

    def records(self):
        return records.read_records(str(self.output), self.manifest["fingerprint"])

    def record(self):
        (only,) = self.records()
        return only

    def metrics(self):
        return stored_metrics.latest_metrics(str(self.output), self.manifest["fingerprint"])

    def log(self, node=0):
        path = records.log_path(str(self.output), node)
        return path.read_text() if path.exists() else ""

    def lines(self, node=0):
        return [line for line in self.log(node).splitlines() if not line.startswith("[trainstack]")]

    def read(self, name):
        return json.loads((self.output / name).read_text())

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.02)


@pytest.fixture
def run(tmp_path: Path):
    run = Run(tmp_path)
    yield run
    for process in run.processes:
        process.terminate()
        process.communicate()


@pytest.fixture
def awkward():
    return [
        "it's",
        '"quoted"',
        "$HOME",
        "$$",
        "${local_rank}",
        "a\nb",
        "",
        " ",
        "é中",
        "`id`;*",
        "\\",
        "--nnodes",
        "--m",
    ]
