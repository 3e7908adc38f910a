import dataclasses
import json

from trainstack_trainer.node import records, stored_metrics


def record(node=0, state="failed", **fields):
    return dataclasses.replace(records.Record("run", "abc", node, 2, "host", 0, state, started=1.0), **fields)


def test_reading_skips_junk_and_unknown_keys(tmp_path):
    written = record(last_lines=("a",))
    records.write_record(str(tmp_path), written)
    path = records.record_path(str(tmp_path), "abc", 0)
    path.write_text(json.dumps({**json.loads(path.read_text()), "newer": 1}))
    for node, junk in enumerate(["{", "[]", "3", '{"node": 1}'], start=1):
        path.with_name(f"node-{node}.json").write_text(junk)
    assert records.read_records(str(tmp_path), "abc") == [written]
    assert records.read_records(str(tmp_path), "other") == []


def test_completion_needs_every_node():
    assert not records.is_completed([])
    assert not records.is_completed([record(0, "completed")])
    assert not records.is_completed([record(0, "completed"), record(1, "stopped")])
    assert records.is_completed([record(0, "completed"), record(1, "completed")])


def test_the_first_failure_is_the_earliest_of_the_latest_try():
    cause = record(1, failed_at=5.0, started=3.0, restart=1)
    assert records.first_failure([record(0, failed_at=6.0, started=3.5, restart=1), cause]) == cause
    assert records.first_failure([record(0, failed_at=2.0), cause]) == cause
    assert records.first_failure([record(0, "running", started=9.0), cause]) is None
    assert records.first_failure([]) is None


def test_a_failure_s_description():
    failed = record(1, error="rank 1 exited with code 7", last_lines=("a", "b"))
    assert records.describe_failure(failed) == "node 1 (host): rank 1 exited with code 7\n    a\n    b"


def test_metrics_are_merged_leniently(tmp_path):
    records.write_record(str(tmp_path), record())
    assert stored_metrics.latest_metrics(str(tmp_path), "abc") == {}
    lines = b'{"step": 1, "lr": 0.1}\n\xff\n[1]\n{"step": 2, "loss": NaN, "norm": [-1e999]}\n{"step": 3'
    records.metrics_path(str(tmp_path)).write_bytes(b'{"step": 0}\n' * 50000 + lines)
    assert stored_metrics.latest_metrics(str(tmp_path), "abc") == {
        "step": 2,
        "lr": 0.1,
        "loss": "nan",
        "norm": ["-inf"],
    }
