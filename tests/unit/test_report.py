import json
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainstack.cli.report.best import best, best_points
from trainstack.cli.report.chart import Curve, chart, thinned
from trainstack.cli.report.page import page
from trainstack.cli.report.results import gather, summarise
from trainstack.cli.state import Run
from trainstack.planning.connection import Connection
from trainstack.runs.model import Handle
from trainstack.runs.progress import History, LoggedTry, Source, read_history
from trainstack.runs.status import State, Status
from trainstack.targets.airflow.dag_run import DagRun
from trainstack.targets.kubernetes.kubeflow.scheduler import KubeflowScheduler
from trainstack.targets.kubernetes.names import CONTAINER
from trainstack.targets.local.scheduler import LocalScheduler
from trainstack_trainer.airflow.launch import LOGGER, METRICS_LOGGER
from trainstack_trainer.node import records, stored_metrics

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
    waiting = gather("a", SimpleNamespace(handle=handle("")), Status(State.QUEUED))
    assert (waiting.gpu_hours, waiting.partial) == (0, False)


def test_a_running_try_counts_until_now_and_a_killed_one_makes_a_lower_bound():
    running = result("a", State.RUNNING, history=History(Source.FOLDER, tries=[LoggedTry(0), LoggedTry(3600)]))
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


def aiming(points, **goal):
    return [replace(each, run=replace(each.run, **goal)) for each in points]


def test_a_validation_loss_is_preferred_unless_the_sweep_names_a_metric():
    points = [result("pa", train_loss=1, eval_loss=5, f1=0.2), result("pb", train_loss=2, eval_loss=4, f1=0.1)]
    assert best(points).result.name == "pb"
    assert best(aiming(points, minimize="train_loss")).result.name == "pa"
    assert best(aiming(points, minimize="f1")).result.name == "pb"
    assert "the highest final f1 of 2" in page("s", aiming(points, maximize="f1"), 0)
    assert best([result("pa", train_loss=2, accuracy=1), result("pb", train_loss=1, accuracy=0)]).result.name == "pb"
    assert best(aiming([result("pa", val_loss=2), result("pb", val_loss=1)], minimize="eval_loss")).result.name == "pb"


def test_a_goal_that_no_point_reports_is_named_with_those_that_are():
    text = page("s", aiming([result("pa", loss=1, acc=2)], maximize="accuracy"), 0)
    assert "metrics.maximize is accuracy, which no point reports. They report acc, loss." in text


def folder_curve(folder, nodes=1):
    records.write_record(folder, records.Record("a", "f", 0, nodes, "host", 1, "completed", 1, 2))
    scheduler = LocalScheduler(Connection({"kind": "local", "spool": str(folder)}))
    return read_history(scheduler, replace(handle(folder), nodes=nodes)).losses


def as_lines(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def test_steps_that_start_again_in_a_try_count_on_and_a_new_try_replaces(tmp_path):
    first = as_lines(*({"step": step, "loss": 9} for step in (1, 2, 3)))
    second = as_lines(*({"step": step, "loss": loss} for loss, step in enumerate((1, 2, 1, 2))))
    records.metrics_path(tmp_path).write_text(first + second)
    stored_metrics.write_summary(
        records.summary_path(tmp_path, "f", None), stored_metrics.Summary(tries=[0, len(first)])
    )
    assert folder_curve(tmp_path) == [(1, 0), (2, 1), (3, 2), (4, 3)]


def test_the_last_node_s_curve_goes_back_to_the_epoch_that_a_try_resumes(tmp_path):
    tries = [[(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)], [(1, 1), (2, 0)]]
    path = records.collected_path(tmp_path, "f", 2)
    path.parent.mkdir(parents=True)
    with path.open("w") as file:
        for restart, steps in enumerate(tries):
            lines = ({"epoch": epoch, "step": step, "loss": restart} for epoch, step in steps)
            file.write(as_lines({"_try": restart, "_format": 1}, *lines))
    assert folder_curve(tmp_path, nodes=3) == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)]
    records.metrics_path(tmp_path).write_text(as_lines({"step": 1, "train_loss": "7"}))
    assert folder_curve(tmp_path, nodes=3) == [(1, 7)]


def test_airflow_asks_the_last_node_for_a_loss_that_node_0_lacks():
    run = DagRun(None, "d", "r")
    relayed = {0: {"total_steps": 9, "trainstack.collector": 0}, 2: {"loss": 1, "trainstack.collector": 2}}
    run.entry = lambda node: {"metrics": relayed[node]}
    assert run.describe(Status(State.COMPLETED), 3).metrics == {"loss": 1}


def test_a_point_alone_is_not_called_the_best():
    assert "Best point" not in page("s", [result("pa", loss=1)], 0)
    assert "Best point" in page("s", [result("pa", loss=1), result("pb", loss=2)], 0)


def test_among_many_curves_only_the_grey_ones_lose_detail():
    points = [(step, 1 + step % 7) for step in range(100)]
    *_, grey, coloured = chart([*[Curve("a", points, "rest")] * 600, Curve("b", points, "c0")]).split("<g ")
    assert grey.count(",") < 50 and coloured.count(",") == 100


def test_each_sweeps_best_point_gets_a_line():
    alone = replace(result("x", loss=0), run=Run(handle()))
    results = [result("a1", loss=2), result("a2", loss=1.5), alone, result("b1"), result("b2"), result("c1", loss=1)]
    assert list(best_points(results)) == [
        "Best point of `a`: a2, loss 1.5 (the lowest final loss of 2 completed points).",
        "Sweep `b` has no best point: none has a finite loss or accuracy without having failed.",
    ]
