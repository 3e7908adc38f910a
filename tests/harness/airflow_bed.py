"""The real Airflow of the test bed. Each test has an owner, a part of the DAGs folder and a port of its own."""

import contextlib
import functools
import http.client
import json
import secrets
import shutil
import socket
import socketserver
import sys
import threading
import time
from pathlib import Path
from urllib.parse import urlencode

from tests.harness.bed import Bed
from tests.harness.kubernetes_bed import needed
from tests.harness.names import queue_names
from tests.harness.waiting import eventually

LOGIN = {"AIRFLOW_USERNAME": "admin", "AIRFLOW_PASSWORD": "test"}


def _request(method, path, body, **headers):
    """Returns the status and the reply. A server error, such as a deadlock with Airflow's scheduler, is retried."""
    for pause in (0, 0.5, 1, 2):
        time.sleep(pause)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 8080, timeout=120)) as connection:
            payload = None if body is None else json.dumps(body)
            connection.request(method, path, payload, {"Content-Type": "application/json", **headers})
            reply = connection.getresponse()
            text = reply.read()
        if reply.status < 500:
            return reply.status, json.loads(text or "{}")
    return reply.status, text


@functools.cache
def token():
    login = {"username": LOGIN["AIRFLOW_USERNAME"], "password": LOGIN["AIRFLOW_PASSWORD"]}
    return _request("POST", "/auth/token", login)[1]["access_token"]


class _Forwarder(socketserver.BaseRequestHandler):
    """Passes a connection on to Airflow, unless the test has made Airflow unreachable."""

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
        self.server = f"http://127.0.0.1:{self._gate.server_address[1]}"
        threading.Thread(target=self._gate.serve_forever, daemon=True).start()

    def call(self, method, route, body=None, allow=(), **query):
        """A request to Airflow's REST API. Returns None for a status in `allow`."""
        status, reply = _request(method, f"/api/v2/{route}?{urlencode(query)}", body, Authorization=f"Bearer {token()}")
        assert status < 300 or status in allow, f"{method} {route} gave {status}: {reply}"
        return reply if status < 300 else None

    def config(self):
        places = {"url": self.server, "dags_folder": str(self.dags), "root": str(self.shared / "runs")}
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
        pools = queue_names(self.owner)
        files = [path.name for path in self.dags.glob("trainstack/_files/*")]
        return [
            *sorted(files),
            *self.runs(),
            *(name for name in pools if self.call("GET", f"pools/{name}", allow=[404])),
        ]

    def is_code_archive(self, name):
        return name.endswith(".tar.gz")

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
