"""Schedulers that answer badly or not at all. Their APIs are stubs on the loopback address."""

import json
import threading
from argparse import Namespace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import urllib3

from trainstack.cli import watch
from trainstack.common.errors import Unreachable
from trainstack.runs.status import State, Status
from trainstack.targets.airflow import api as airflow
from trainstack.targets.airflow.dag_run import DagRun
from trainstack.targets.kubernetes import api as kubernetes

CUT = "cut"


class Stub(BaseHTTPRequestHandler):
    """Answers with the server's next status, or with a stream that breaks off."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.client_address, self.path))
        status = self.server.replies.pop(0)
        if status == CUT:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
            self.close_connection = True
        else:
            self.wfile.write(f"HTTP/1.1 {status} X\r\nLocation: /moved\r\nContent-Length: 2\r\n\r\n{{}}".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AIRFLOW_TOKEN", "token")
    monkeypatch.setattr(urllib3.Retry, "sleep", lambda *_: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as made:
        made.url, made.requests, made.replies = f"http://127.0.0.1:{made.server_port}", [], []
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def test_a_log_stream_that_is_cut_is_an_outage(server):
    server.replies = [CUT]
    kubeconfig = {
        "clusters": [{"name": "c", "cluster": {"server": server.url}}],
        "users": [{"name": "u", "user": {"token": "token"}}],
        "contexts": [{"name": "stub", "context": {"cluster": "c", "user": "u"}}],
    }
    lines = kubernetes.Api(kubernetes.KubernetesConnection("volcano", "n", "stub", json.dumps(kubeconfig))).lines(
        "/log"
    )
    assert next(lines) == b"first\n"
    with pytest.raises(Unreachable, match="the stream was cut"):
        next(lines)


def test_airflow_is_asked_again_when_it_is_busy_over_one_connection(server):
    server.replies = [429, 500, 503, 200, 200]
    assert [airflow.Api(server.url).call("GET", "dags") for _ in range(2)] == [{}, {}]
    assert server.replies == [] and len(set(server.requests)) == 1


@pytest.mark.parametrize("status", [429, 502])
def test_an_airflow_that_stays_busy_is_unreachable(server, status):
    server.replies = [status] * 5
    with pytest.raises(Unreachable, match=f"status {status}"):
        airflow.Api(server.url).call("GET", "dags")


def test_airflows_redirect_is_not_followed(server):
    server.replies = [307, 200]
    with pytest.raises(Unreachable, match="status 307"):
        airflow.Api(server.url).call("GET", "dags")
    assert [path for _, path in server.requests] == ["/api/v2/dags"]


@pytest.mark.parametrize(
    ("first", "blamed"),
    [
        ({"error": "in any words", "follows_peer": True}, 1),
        ({"error": "the disk has stopped", "follows_peer": False}, 0),
        ({"error": "node 1 has stopped"}, 1),
        ({"error": "the task of node 1 is failed"}, 1),
        ({"error": "its own fault"}, 0),
    ],
)
def test_airflow_blames_no_node_that_only_followed_another(first, blamed):
    def call(method, route, **_):
        return {"value": entries.pop(0)}

    entries = [first, {"error": "no memory"}]
    status = DagRun(SimpleNamespace(call=call), "dag", "run").describe(Status(State.FAILED), 2)
    assert status.reason.startswith(f"node {blamed}: ")


def test_wait_sits_out_an_outage(monkeypatch, capsys):
    answers = [Unreachable("Down."), Status(State.RUNNING), Unreachable("Down."), Status(State.COMPLETED)]

    def status():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    run = SimpleNamespace(status=status, after=(), awaits_object=False)
    monkeypatch.setattr(watch, "deployed_runs", lambda stack: {"a": run})
    monkeypatch.setattr(watch.time, "sleep", lambda seconds: None)
    watch.wait(Namespace(stack=None, run=None, timeout=None))
    assert capsys.readouterr().out == "a: running\na: completed\n"
