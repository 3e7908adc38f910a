"""The real Airflow of the test bed. Each test has an owner, a part of the DAGs folder and a port of its own."""

import contextlib
import os
import secrets
import shutil
import socket
import socketserver
import sys
import threading
from pathlib import Path
from unittest import mock

from tests.harness.bed import Bed
from tests.harness.kubernetes_bed import needed
from tests.harness.waiting import eventually
from trainstack.common.names import Scope
from trainstack.targets.airflow.api import Api

LOGIN = {"AIRFLOW_USERNAME": "admin", "AIRFLOW_PASSWORD": "test"}


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        if self.server.is_open:
            with socket.create_connection(("127.0.0.1", 8080)) as airflow:
                threading.Thread(target=self.copy, args=(self.request, airflow), daemon=True).start()
                self.copy(airflow, self.request)

    def copy(self, source, destination):
        with contextlib.suppress(OSError):
            while chunk := source.recv(65536):
                destination.sendall(chunk)


class AirflowBed(Bed):
    def __init__(self, folder):
        super().__init__(folder)
        self.owner = secrets.token_hex(4)
        self.dags = Path(needed("TEST_AIRFLOW_DAGS"), self.owner)
        self.dags.mkdir()
        self.environment = LOGIN
        self._gate = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forwarder)
        self._gate.is_open, self._gate.daemon_threads = True, True
        threading.Thread(target=self._gate.serve_forever, daemon=True).start()

    def call(self, *arguments, **options):
        with mock.patch.dict(os.environ, LOGIN):
            return Api("http://127.0.0.1:8080").call(*arguments, **options)

    def config(self):
        url = f"http://127.0.0.1:{self._gate.server_address[1]}"
        places = {"url": url, "dags_folder": str(self.dags), "root": str(self.shared / "runs")}
        defaults = {"python": sys.executable, "airflow": {"retry_delay": "1s"}}
        return {"target": {"kind": "airflow", "owner": self.owner, **places}, "defaults": defaults}

    def hidden_gpus(self, number):
        return {"env": {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(number)))}}

    def dag_ids(self):
        return sorted(path.stem for path in self.dags.glob("trainstack/*.py"))

    def runs(self, *states):
        """The routes of this test's DAG runs."""
        pages = [self.call("GET", f"dags/{each}/dagRuns", allow=[404]) for each in self.dag_ids()]
        found = [run for page in pages if page for run in page["dag_runs"] if not states or run["state"] in states]
        return [f"dags/{run['dag_id']}/dagRuns/{run['dag_run_id']}" for run in found]

    def objects(self):
        pools = [Scope("my-project", "test", self.folder).name(self.owner, key) for key in "qr"]
        files = [path.name for path in self.dags.glob("trainstack/_files/*")]
        return [
            *sorted(files),
            *self.runs(),
            *(name for name in pools if self.call("GET", f"pools/{name}", allow=[404])),
        ]

    def has_job(self):
        return bool(self.runs())

    def forget(self):
        eventually(lambda: not self.runs("queued", "running"), "the DAG runs to end", pause=0.5)
        for run in self.runs():
            self.call("DELETE", run)

    def _fail_all(self):
        for run in self.runs("queued", "running"):
            self.call("PATCH", run, {"state": "failed"})

    def vanish(self):
        self._fail_all()
        self.forget()

    def preempt(self):
        (run,) = self.runs("running")
        _, dag_id, _, run_id = run.split("/")
        chosen = {"dag_run_id": run_id, "task_ids": ["node_1"], "dry_run": False, "only_failed": False}
        self.call("POST", f"dags/{dag_id}/clearTaskInstances", chosen | {"reset_dag_runs": False})

    @contextlib.contextmanager
    def unreachable(self):
        self._gate.is_open = False
        try:
            yield
        finally:
            self._gate.is_open = True

    def close(self):
        self._fail_all()
        shutil.rmtree(self.dags)
        self._gate.shutdown()
        self._gate.server_close()
