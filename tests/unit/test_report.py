import json
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainstack.cli.report.chart import Curve, chart, thinned
from trainstack.cli.report.page import page
from trainstack.cli.report.results import best, gather, summarise
from trainstack.cli.state import Run
from trainstack.planning.connection import Connection
from trainstack.runs.model import Handle
from trainstack.runs.progress import History, Source, Try, read_history
from trainstack.runs.status import State, Status
from trainstack.targets.airflow.dag_run import DagRun
from trainstack.targets.kubernetes.kubeflow.scheduler import KubeflowScheduler
from trainstack.targets.kubernetes.names import CONTAINER
from trainstack.targets.local.scheduler import LocalScheduler
from trainstack_trainer.airflow.launch import LOGGER, METRICS_LOGGER
from trainstack_trainer.node import records

START = "[trainstack] run {!r}, node 0 of 1, restart 0: host, 1970-01-01 0{}:00:00 UTC\n"
END = "[trainstack] node 0 failed after 1800.0 s: exit code 1\n"


def handle(output="/nowhere"):
    return Handle({}, "a", "a", "f", str(output), 1, 8)


def result(name, state=State.COMPLETED, reason="", spec=None, history=None, **metrics):
    run = Run(handle(), spec=spec or {}, sweep=name[:-1], point={"x": name})
    return summarise(name, run, Status(state, reason, metrics), history or History(), 7200)


def test_the_folder_gives_the_curve_across_a_resume_and_every_try(tmp_path):
    other = '{"step": -1, "loss": 9}\n'
    lines = [json.dumps({"step": step, "loss": loss}) for step, loss in [(1, 5), (2, 4), (3, 3), (2, 4.5), (3, None)]]
    lines += ['{"step": 4, "loss": "x"}', "[1]", '{"step": 4}', '{"loss": 1}', '{"step": 6, "lo']
    records.metrics_path(tmp_path).write_text(other + "\n".join(lines))
    record = records.Record("a", "f", 0, 1, "host", 1, "completed", 7200.5, 7260.5, metrics_offset=len(other))
    records.write_record(tmp_path, record)
    (tmp_path / "logs").mkdir()
    log = START.format("b", 0) + END + START.format("a", 1) + END + START.format("a", 2)
    records.log_path(tmp_path, 0).write_text(log)
    history = read_history(LocalScheduler(Connection({"kind": "local", "spool": str(tmp_path)})), handle(tmp_path))
    assert history.losses == [(1, 5), (2, 4.5), (3, None), (4, None), (5, 1)]
    assert [each.seconds for each in history.tries] == [1800, 60]


def test_without_the_folder_the_pods_log_is_used_and_the_page_says_so():
    log = START.format("a", 1) + '[trainstack] metrics {"step": 1, "loss": 3}\n' + END
    labels = {"batch.kubernetes.io/job-completion-index": "0"}
    pod = {
        "metadata": {"name": "p", "creationTimestamp": "", "labels": labels},
        "status": {"containerStatuses": [{"name": CONTAINER, "state": {"running": {}}}]},
    }
    client = KubeflowScheduler(Connection({"kind": "kubeflow", "namespace": "n", "context": "", "kubeconfig": ""}))
    client.api = SimpleNamespace(items=lambda *_: [pod], read=lambda *_, **__: log.encode())
    relayed = result("a", history=read_history(client, handle()), step=2, loss=2)
    assert (relayed.history.source, relayed.history.losses, relayed.gpu_hours) == (Source.RELAY, [(1, 3), (2, 2)], 4)
    text = page("s", [relayed, result("b", loss=1)], 0)
    assert "log that the scheduler has kept" in text
    assert "only the latest metrics" in text


def test_airflow_gives_relayed_metrics_only_when_asked():
    content = [{"logger": LOGGER, "event": "line"}, {"logger": METRICS_LOGGER, "event": "metrics"}]
    run = DagRun(SimpleNamespace(call=lambda *_, **__: {"content": content}), "d", "r")
    run.tasks = lambda: SimpleNamespace(get=lambda *_: {"try_number": 1})
    assert (list(run.log(0, {})), list(run.log(0, {}, metrics=True))) == (["line"], ["line", "metrics"])


def test_no_client_is_asked_about_a_run_without_a_job():
    waiting = gather("a", SimpleNamespace(handle=handle(""), status=lambda: Status(State.QUEUED)))
    assert (waiting.gpu_hours, waiting.partial) == (0, False)


def test_a_running_try_counts_until_now_and_a_killed_one_makes_a_lower_bound():
    running = result("a", State.RUNNING, history=History(Source.FOLDER, tries=[Try(0), Try(3600)]))
    assert (running.gpu_hours, running.partial) == (8, True)


def test_the_best_point():
    others = [result("nan", loss=None), result("failed", State.FAILED, loss=0), result("early", State.RUNNING, loss=1)]
    assert best([*others, result("a", loss=3), result("b", loss=2)]).result.name == "b"
    assert "highest final accuracy" in (found := best([result("a", accuracy=0.9), result("b", accuracy=0.5)])).rule
    assert found.result.name == "a"
    assert "latest loss" in best(others).rule
    assert best(others[:2]) is None


def test_thinning_keeps_ends_and_spikes():
    kept = thinned([(step, 99 if step == 4321 else 1) for step in range(10_000)], 100)
    assert len(kept) <= 102
    assert {(0, 1), (4321, 99), (9999, 1)} <= set(kept)


FINITE = st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(st.tuples(FINITE, st.none() | FINITE), max_size=6))
def test_any_numbers_can_be_drawn(points):
    drawn = chart([Curve("a", points, "c0")])
    assert "nan" not in drawn
    assert "inf" not in drawn


@pytest.mark.parametrize("text", ["<script>alert(1)</script>", "\"'><img src=x onload=y>", "&lt;\\n</title></pre>"])
def test_names_and_logs_stay_text(text):
    runs = [result(text + end, reason=text, spec={"env": {text: end + text}}, loss=1) for end in "12"]
    runs.append(result(f"{text}3", State.FAILED, f"{text}\x1b[31m\udcff"))
    parser, tags, data = HTMLParser(), set(), []
    parser.handle_starttag = lambda name, attributes: tags.update([name, *dict(attributes)])
    parser.handle_data = data.append
    parser.feed(page(text, runs, 0).encode().decode())
    assert not tags & {"script", "img", "src", "onload", "href"}
    assert {text, f"{text}1", f"{text}\\x1b[31m\\udcff"} <= set(data)


def test_only_settings_that_differ_are_shown_and_secrets_are_not():
    secret = {"4dabf18193072939515e22adb298388d": "1b47", "ciphertext": "hidden"}
    specs = [{"image": "same", "params": {"lr": 1}, "args": [secret]}, {"image": "same", "params": {"lr": 2}}]
    text = page("s", [result(f"p{index}", spec=spec) for index, spec in enumerate(specs)], 0)
    assert [word in text for word in ("params.lr", "[secret]", "same", "hidden")] == [True, True, False, False]
