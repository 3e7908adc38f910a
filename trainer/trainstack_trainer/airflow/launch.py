"""The node launcher, as a child of a task."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainstack_trainer.node.relay import MARK, relayed

LOGGER = "trainstack.node"
METRICS_LOGGER = f"{LOGGER}.metrics"


class LauncherProcess:
    """Runs the launcher and copies its output to the task's log. The workers stop when the context or the task ends."""

    def __init__(self, files: Path, variables: Mapping[str, str], locks: Sequence[int]) -> None:
        self.metrics: dict[str, Any] = {}
        self.record: dict[str, Any] = {}
        self._result = tempfile.NamedTemporaryFile(prefix="trainstack-result-")  # noqa: SIM115
        lifeline, self._lifeline = os.pipe()
        # Airflow's own settings hold the credentials of its database.
        env = {name: value for name, value in os.environ.items() if not name.lstrip("_").startswith("AIRFLOW")}
        env.update(variables, TRAINSTACK_LIFELINE_FD=str(lifeline), TRAINSTACK_TERMINATION_LOG=self._result.name)
        self._process = subprocess.Popen(
            [sys.executable, str(files / "runtime.zip"), "manifest.json"],
            cwd=files,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lifeline, *locks],
            start_new_session=True,
        )
        os.close(lifeline)
        self._copier = threading.Thread(target=self._copy_log, daemon=True)
        self._copier.start()

    def __enter__(self) -> LauncherProcess:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lifeline)
        self._process.wait()
        self._copier.join(5)
        with self._result:
            self.record = json.loads(self._result.read() or "{}")
        self.metrics = self.record.pop("metrics", self.metrics)

    def wait(self, seconds: float) -> int | None:
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def stop(self) -> None:
        self._process.terminate()

    def _copy_log(self) -> None:
        assert self._process.stdout is not None
        for raw in self._process.stdout:
            line = raw.decode(errors="replace").rstrip("\n")
            if line.startswith(MARK):
                self.metrics = relayed(line)
                logging.getLogger(METRICS_LOGGER).info("%s", line)
            else:
                logging.getLogger(LOGGER).info("%s", line)
