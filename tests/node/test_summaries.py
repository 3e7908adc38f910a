import json
import os
import shutil
from types import SimpleNamespace

import pytest

from trainstack_trainer.node import metric_lines, records, stored_metrics
from trainstack_trainer.node.metric_lines import STARTED_OVER
from trainstack_trainer.node.redaction import Redactor
from trainstack_trainer.node.relay import Relay, choose_relayed, relayed
from trainstack_trainer.node.summaries import Summaries


class Folder:
    """An output folder whose summaries are kept in this process, as a launcher keeps them."""

    def __init__(self, path):
        self.output = str(path)

    def begin(self, node=0, secrets=()):
        record = records.Record("run", "f", node, 3, "host", 0, "running", 1.0)
        summaries = Summaries(SimpleNamespace(output=self.output, fingerprint="f", secrets=secrets), record)
        records.write_record(self.output, record)
        return summaries

    def path(self, node=None):
        return records.metrics_path(self.output) if node is None else records.collected_path(self.output, "f", node)

    def write(self, *lines, node=None):
        with self.path(node).open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def one_try(self, lines, node=None, **keys):
        summaries = self.begin(node or 0, **keys)
        self.write(*lines, node=node)
        summaries.finish()

    def metrics(self):
        return stored_metrics.latest_metrics(self.output, "f")


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def losses(*steps, **more):
    return [{"step": step, "loss": 1.5, **more} for step in steps]


def test_the_own_file_wins_and_then_a_node_with_a_loss(folder):
    folder.one_try([{"_try": 0, "_format": 1}, {"total_steps": 9}], node=0)
    assert folder.metrics() == {"total_steps": 9}
    for node in (1, 2, 0):
        folder.one_try([{"loss": node}], node=node)
        assert folder.metrics()["loss"] == node
    folder.one_try([{"accuracy": 1}])
    assert folder.metrics() == {"accuracy": 1}


def test_a_rare_metric_outlasts_a_flood(folder):
    lines = losses(*range(60_000))
    lines[12_345]["accuracy"] = 0.5
    lines[20_000] |= {"acc1": 1, "nested": {"accuracy": 7}}
    lines[20_001]["acc5"] = 5
    folder.one_try(lines)
    rare = {"accuracy": 0.5, "acc1": 1, "acc5": 5, "nested": {"accuracy": 7}}
    assert folder.metrics() == {"step": 59_999, "loss": 1.5, **rare}


def test_a_client_parses_only_what_the_summary_lacks(folder, monkeypatch):
    folder.one_try(losses(*range(1000), accuracy=1))
    folder.write({"step": 1000})
    parsed, parse = [], metric_lines.parse
    monkeypatch.setattr(metric_lines, "parse", lambda line: parsed.append(line) or parse(line))
    assert folder.metrics() == {"step": 1000, "loss": 1.5, "accuracy": 1}
    assert b"".join(parsed) == b'{"step": 1000}'


@pytest.mark.parametrize("has_summary", [True, False])
@pytest.mark.parametrize("value", ["x" * 300_000, [0.123456789012345] * 60_000], ids=["text", "list"])
def test_a_huge_value_is_left_out_and_the_rest_of_its_line_stays(folder, has_summary, value):
    folder.one_try([{"accuracy": 1}, {"step": 2, "huge": value, "loss": 3}])
    if not has_summary:
        records.summary_path(folder.output, "f", None).unlink()
    found = folder.metrics()
    assert (found["accuracy"], found["step"], found["loss"]) == (1, 2, 3)
    assert len(json.dumps(found)) < 100


def test_endless_lines_names_and_nesting_leave_the_summary_small(folder):
    deep = json.loads("[" * 200 + "]" * 200)
    names = [{f"layer_{index}": index} for index in range(5000)]
    folder.one_try([{"val_loss": 2, "deep": deep}, {"blob": "x" * 5_000_000}, *names, *losses(7)])
    found = folder.metrics()
    assert (found["val_loss"], found["step"], "deep" in found) == (2, 7, False)
    assert len(json.dumps(found)) <= 16 * 1024


def test_a_file_that_is_written_anew_is_read_anew(folder):
    summaries = folder.begin()
    for step in (1, 2):
        folder.path().write_text(json.dumps({"step": step}))
        assert folder.metrics() == {"step": step}
        summaries.finish()
        assert folder.metrics() == {"step": step}


def test_a_pipe_in_place_of_the_file_holds_up_nobody(folder):
    os.mkfifo(folder.path())
    folder.one_try([], node=0)
    assert folder.metrics() == {}


@pytest.mark.parametrize("secret", ["hunter2/+", "123456789"])
def test_no_secret_is_read_before_or_after_the_launcher_has_seen_it(folder, monkeypatch, secret):
    monkeypatch.setenv("TOKEN", secret)
    summaries = folder.begin(secrets=["TOKEN"])
    url = f"s3://me:{secret.replace('/+', '%2F%2B')}@host/a"
    folder.write({"step": 1, "checkpoint": url, f"of {secret}": 2, "by": {secret: 3}, "loss": 123456789})
    assert secret[:7] not in json.dumps(folder.metrics())
    summaries.finish()
    found = folder.metrics()
    assert secret[:7] not in json.dumps(found)
    assert (found["checkpoint"], found["of [secret]"], found["by"]) == ("s3://me:[secret]@host/a", 2, {"[secret]": 3})


def test_a_step_that_is_a_secret_is_not_stored(folder, monkeypatch):
    monkeypatch.setenv("TOKEN", "1234567")
    folder.one_try([{"step": 1234567, "loss": 1}], secrets=["TOKEN"])
    assert "1234567" not in records.summary_path(folder.output, "f", None).read_text()


@pytest.mark.parametrize("node", [None, 2])
@pytest.mark.parametrize(
    ("tries", "lost"),
    [
        ([losses(1, 2, 3, 4), losses(1, 2)], 4),
        ([losses(50, 100, 150), [], losses(50), losses(100)], 150),
        ([[{"step": 1}, {"step": 9}], [{"step": 1}]], 9),
        ([losses(1, 9, epoch=0) + losses(1, 5, epoch=1), losses(1, epoch=0)], 9),
        ([losses(1, 2, 3, 4), losses(3, 4, 5)], None),
        ([losses(1), losses(1, 2)], None),
        ([losses(1000, 1001, 1010), losses(1000)], None),
        ([losses(1, 9, 1, 9, 1, 5)], None),
        ([losses(1, 9, 1, 5), losses(1, 9)], None),
        ([losses(1, 9, epoch=0), losses(1, epoch=1)], None),
        ([losses(1, 9), [{"step": 0, "total_steps": 20}, {"step": 1, "val_loss": 1}, *losses(8)]], None),
    ],
)
def test_starting_over(folder, node, tries, lost):
    for lines in tries:
        folder.one_try(lines, node=node)
    assert folder.metrics().get(STARTED_OVER) == lost


def test_the_launcher_relays_and_leaves_a_summary_without_secrets(run):
    script = """
        with open(os.environ["TRAINSTACK_METRICS"], "a") as file:
            for step in range(1, 6):
                print(json.dumps({"step": step, "loss": 2, "checkpoint": "/a/" + os.environ["TOKEN"]}), file=file)
        sys.exit(os.environ["T_TRY"] == "0")
    """
    run.script(script, secrets=["TOKEN"], relay_metrics=True)
    message = run.folder / "message"
    for restart, code in enumerate([1, 0]):
        env = {"TOKEN": "hunter2", "T_TRY": str(restart), "TRAINSTACK_TERMINATION_LOG": str(message)}
        assert run.finish(env=env) == code
    expected = {"step": 5, "loss": 2, "checkpoint": "/a/[secret]", STARTED_OVER: 5}
    assert run.metrics() == json.loads(message.read_text())["metrics"] == expected


def test_the_last_node_relays_what_it_has_collected(run):
    path = records.collected_path(str(run.output), "abc123", 1)
    path.parent.mkdir(parents=True)
    path.write_text('{"_try": 0, "_format": 1}\n{"step": 4, "loss": 2}\n')
    message = run.folder / "message"
    run.shell("true", nodes=2, relay_metrics=True)
    assert run.finish(1, {"TRAINSTACK_TERMINATION_LOG": str(message)}) == 0
    for last in (relayed(run.stdout), json.loads(message.read_text())["metrics"]):
        assert choose_relayed(2, [{}, last].__getitem__) == {"step": 4, "loss": 2}
        assert choose_relayed(2, [{"accuracy": 1}, last].__getitem__) == {"accuracy": 1}
        assert choose_relayed(2, [last | {"step": 3}, last].__getitem__)["step"] == 4


def test_unchanged_metrics_are_relayed_again_only_after_much_other_output(folder, monkeypatch):
    monkeypatch.setattr("trainstack_trainer.node.relay._EVERY_SECONDS", 0)
    printed = []
    log = SimpleNamespace(copy_to_stdout=printed.append, redactor=Redactor([]))
    relay = Relay(SimpleNamespace(output=folder.output, fingerprint="f"), 0, folder.begin(), log)
    folder.write({"step": 1})
    records.log_path(folder.output, 0).parent.mkdir()
    for logged, lines in ((0, 1), (100, 1), (5000, 2), (5100, 2)):
        records.log_path(folder.output, 0).write_text("x" * logged)
        relay.tick()
        assert len(printed) == lines


def test_a_cleared_folder_is_left_alone_until_it_is_restored(folder):
    summaries = folder.begin()
    shutil.rmtree(folder.output)
    summaries.tick()
    os.mkdir(folder.output)
    folder.write({"step": 1})
    summaries.restore()
    assert records.summary_path(folder.output, "f", None).exists()
    summaries.finish()
    assert folder.metrics() == {"step": 1}


def test_a_later_run_that_replaces_the_file_does_not_change_this_one_s_metrics(folder):
    folder.one_try(losses(1, 2))
    later = records.Record("run", "g", 0, 1, "host", 0, "running", 2.0, metrics_offset=folder.path().stat().st_size)
    records.write_record(folder.output, later)
    folder.path().write_text('{"step": 9}\n')
    assert folder.metrics() == {"step": 2, "loss": 1.5}


def test_a_damaged_summary_lets_only_progress_through(folder):
    folder.one_try([{"step": 1, "checkpoint": "hunter2", "hunter2": 1}])
    records.summary_path(folder.output, "f", None).write_text("")
    assert folder.metrics() == {"step": 1}
