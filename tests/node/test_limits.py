"""The time limit that the launcher keeps, and how the nodes of a DAG run report a failure."""

import dataclasses
import json
import subprocess
import sys
import time

import pytest

from trainstack.archives.runtime import runtime_zip
from trainstack_trainer.airflow.gang import Gang, TryFailed
from trainstack_trainer.node import records
from trainstack_trainer.node.limits import FINAL_EXIT_CODE


def stored(run):
    return json.loads(records.record_path(str(run.output), "abc123", 0).read_text())


def test_a_try_that_reaches_the_limit_says_so_in_its_cause_and_is_not_retried(run):
    assert run.shell("sleep 100", limits={"seconds": 1, "retries": 5}).finish() == FINAL_EXIT_CODE
    assert (stored(run)["cause"], run.record().error) == ("time_limit", "it reached its time limit of 1 s")


@pytest.mark.parametrize(("cause", "code"), [(None, 3), (records.TIME_LIMIT, FINAL_EXIT_CODE)])
def test_only_a_peers_cause_and_not_its_words_ends_the_retries(run, cause, code):
    peer = records.Record("a", "abc123", 1, 2, "host", 0, "failed", 1.0, ended=time.time() + 1000, cause=cause)
    records.write_record(str(run.output), dataclasses.replace(peer, error="it reached its time limit of 1 s"))
    assert run.shell("exit 3", nodes=2, limits={"retries": 5}).finish() == code
    assert "cause" not in stored(run)


def test_a_record_is_read_without_a_cause_and_with_keys_of_a_newer_launcher():
    record = records.Record("a", "f", 0, 1, "host", 0, "failed", 1.0, last_lines=("x",))
    assert records.Record.load(json.loads(json.dumps(record.dump())) | {"new": 1}) == record


@pytest.mark.parametrize(
    ("state", "entry", "stopped", "follows_peer"),
    [
        ("running", {"token": "", "error": "rank 1 exited with code 3"}, False, True),
        ("failed", {"token": ""}, False, True),
        ("up_for_retry", {"token": ""}, False, False),
        ("running", {"token": ""}, True, False),
    ],
)
def test_an_airflow_node_knows_whether_it_only_follows_a_peers_failure(state, entry, stopped, follows_peer):
    class XComs:
        nodes = 2
        post = staticmethod(lambda **_: None)
        read = staticmethod(lambda _: entry)
        states = staticmethod(lambda: ["running", state])
        stop_requested = staticmethod(lambda: stopped)

    with pytest.raises(TryFailed) as raised:
        Gang(XComs, 0, 1).check()
    assert raised.value.follows_peer is follows_peer


AIRFLOW_TASK = """
import pathlib, sys, types
sys.modules["airflow"] = sys.modules["airflow.sdk"] = types.SimpleNamespace(Variable=None)
sys.modules["airflow.sdk.exceptions"] = types.SimpleNamespace(AirflowFailException=SystemExit)
sys.modules["airflow.sdk.configuration"] = types.SimpleNamespace(conf=types.SimpleNamespace(get=lambda *_, **__: None))
sys.path.insert(0, "runtime.zip")
from trainstack_trainer.airflow import tasks

task = types.SimpleNamespace(
    dag_id="d", run_id="r", try_number=1,
    xcom_push=lambda key, value: pathlib.Path("entry.json").write_text(value),
    xcom_pull=lambda **_: None,
    get_task_states=lambda **_: {"r": {"node_0": "running"}},
)
tasks.node(pathlib.Path.cwd(), task, 0, None, 10)
"""


def test_an_airflow_task_publishes_the_cause_beside_its_record(run):
    variables = {name: f"TRAINSTACK_{name.upper()}" for name in run.manifest["variables"]}
    run.shell("sleep 100", limits={"seconds": 1, "retries": 5}, variables=variables)
    (run.folder / "manifest.json").write_text(json.dumps(run.manifest))
    (run.folder / "runtime.zip").write_bytes(runtime_zip())
    done = subprocess.run([sys.executable, "-I", "-c", AIRFLOW_TASK], cwd=run.folder, capture_output=True, text=True)
    assert done.stderr == "it reached its time limit of 1 s\n"
    entry = json.loads((run.folder / "entry.json").read_text())
    assert (entry["cause"], entry["final"], entry["follows_peer"]) == ("time_limit", True, False)
    assert entry["record"]["state"] == "failed" and "cause" not in entry["record"]
