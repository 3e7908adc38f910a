"""The sources of collected metrics. Bars, event files and CSV files come from the libraries that really write them."""

import io
import itertools
import json
import os
import random
import shutil
import signal
import time

import numpy
import pytest
from pydantic import ValidationError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto
from tqdm import tqdm

from trainstack.spec.metrics import Metrics
from trainstack_trainer.node import records
from trainstack_trainer.node.collect import budget, formats, search, writer
from trainstack_trainer.node.collect.collector import Collector
from trainstack_trainer.node.collect.points import common_name
from trainstack_trainer.node.log import Log
from trainstack_trainer.node.manifest import Manifest
from trainstack_trainer.node.redaction import Redactor


class Node(io.TextIOBase):
    """A collector with one worker, whose output this is. Each `look` comes a minute after the last."""

    encoding = "utf-8"

    def __init__(self, folder, monkeypatch):
        self.folder, self.now = folder, 1000.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def begin(self, *patterns, restart=0):
        manifest = Manifest("r", "f", {"kind": "script"}, str(self.folder), {}, "none", metric_patterns=patterns)
        self.path = records.collected_path(str(self.folder), "f", 0)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.collector = Collector(manifest, 0, restart, Log(self.folder / "log", Redactor([])))
        self.collector.finish_earlier_try()
        self.collector.begin()
        self.listener = self.collector.listener()
        return self

    def write(self, text):
        self.listener(text)

    def look(self, seconds=59):
        self.now += seconds
        self.collector.tick()
        return self.points()

    def end(self):
        self.collector.close()
        assert "no more metrics" not in (self.folder / "log").read_text()
        return self.points()

    def points(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [point for point in map(json.loads, lines) if "_try" not in point]


@pytest.fixture
def node(tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGVTALRM)
    yield Node(tmp_path, monkeypatch).begin()
    signal.signal(signal.SIGVTALRM, handler)


def curve(points, name="loss"):
    return [(point.get("step"), point[name]) for point in points if name in point]


def event(step, tag="train/loss", **value):
    data = io.BytesIO()
    summary = Summary(value=[Summary.Value(tag=tag, **(value or {"simple_value": step / 10}))])
    RecordWriter(data).write(Event(wall_time=1.7e9, step=step, summary=summary).SerializeToString())
    return data.getvalue()


def append(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(b"".join(parts))


@pytest.mark.parametrize(
    ("line", "point"),
    [
        (
            "INFO - \x1b[31mstep: 10  \x1b[32mloss:  8.125  \x1b[36mmemory: 60.00GiB(75.00%)  tps: 5,762  mfu: N/A",
            {"step": 10, "loss": 8.125, "memory": 60, "tps": 5762},
        ),
        ("validate step:  5  loss:  7.5000  tps: 12", {"step": 5, "val_loss": 7.5, "val_tps": 12}),
        ("step: 10  loss: -1.0000  tps: 5", None),
        ("eval step: 5 loss: 2", None),
        ("[Validation] step: 5 loss: 2", None),
        ("INFO:root:Evaluating - step: 5 loss: 2", None),
        ("eval global_step: 5 loss: 2", None),
        ("step: 5 loss: 2 (eval)", None),
        ("test_run - INFO - step: 5 loss: 2", {"step": 5, "loss": 2}),
        ("lr_test | step: 5 loss: 2", {"step": 5, "loss": 2}),
        ("INFO:test:step: 5 loss: 2", {"step": 5, "loss": 2}),
        (
            "[INFO|DP=0]\x1b[0m: iteration: 10 / 100 | consumed_tokens: 41K | lm_loss: 8.12 | eta: 0:01:02",
            {"step": 10, "total_steps": 100, "consumed_tokens": 41000, "loss": 8.12},
        ),
        (
            " iteration      100/    1000 | elapsed time per iteration (ms): 9.5 | lm loss: NAN | loss scale: 1.0 |",
            {"step": 100, "total_steps": 1000, "elapsed_time_per_iteration_ms": 9.5, "loss": "nan", "loss_scale": 1},
        ),
        (
            " validation loss at iteration 100 | lm loss value: 7.000000E+00 | lm loss PPL: 1.096633E+03 | ",
            {"step": 100, "val_loss": 7, "val_loss_PPL": 1096.633},
        ),
        (" validation loss at iteration 9 on test set | lm loss value: 7.0E+00 | ", {"step": 9, "test_loss": 7}),
        ("iter 10: loss 2.6033, time 120.00ms, mfu -100.00%", {"step": 10, "loss": 2.6033, "time_ms": 120}),
        ("step 0: train loss 4.2000, val loss 4.3000", {"step": 0, "mean_loss": 4.2, "val_loss": 4.3}),
        ("{'loss': 2.5, 'learning_rate': 3e-05, 'epoch': 0.5}", {"loss": 2.5, "learning_rate": 3e-5, "epoch": 0.5}),
        ("{'loss': '-inf', 'epoch': '1'}", {"loss": "-inf", "epoch": 1}),
        ("{'train_runtime': '9', 'train_loss': '2.5'}", {"train_runtime": 9, "mean_loss": 2.5}),
        ("{'weights': {'loss': 0.5}, 'epoch': 3}", None),
        ("{'loss': 'mse', 'epoch': 3}", None),
    ],
)
def test_known_lines(node, line, point):
    for character in f"{line}\n":
        node.write(character)
        node.look()
    assert node.end() == ([point] if point else [])


@pytest.mark.parametrize("looks", [False, True])
def test_the_trainers_lines_get_the_exact_step_of_its_bar(node, looks):
    def show(bar, **metrics):
        bar.write(str({**metrics, "epoch": "1"}), file=node)
        if looks:
            node.look()

    with tqdm(total=3, file=node) as before:
        before.update(3)
    with tqdm(total=100, file=node, mininterval=1e6) as bar:
        bar.update(10)
        show(bar, loss="2.5")
        bar.update(10)
        with tqdm(total=100, file=node, leave=False, mininterval=0) as evaluation:
            evaluation.update(77)
            show(bar, eval_loss="2.25")
        bar.update(80)
        show(bar, train_runtime="9", train_loss="2.4")
    with tqdm(total=4, file=node) as after:
        after.update(4)
    print({"eval_loss": 2.0, "epoch": 1}, file=node)
    points = node.end()
    assert curve(points) == [(10, 2.5)]
    assert curve(points, "val_loss") == [(20, 2.25), (100, 2)]
    assert {point["total_steps"] for point in points} == {100}


def test_only_a_plain_bar_gives_progress_and_only_until_something_else_has_steps(node):
    for options in {"desc": "Map"}, {"unit": "B", "unit_scale": True}, {"postfix": {"a": 1}}, {}:
        assert node.look() == []
        with tqdm(total=900, file=node, mininterval=0, **options) as bar:
            assert node.look() == []
            bar.update(7)
            node.look()
    assert node.points() == [{"step": 7, "total_steps": 900}]
    append(node.folder / "events.out.tfevents.1", event(5000))
    with tqdm(total=900, file=node, mininterval=0) as bar:
        bar.update(8)
        assert node.look()[1:] == [{"total_steps": 0}, {"step": 5000, "loss": 500}]


def test_events_of_every_kind_of_scalar(node):
    append(
        node.folder / "a" / "b" / "events.out.tfevents.1.host",
        event(0, "hp_metric", simple_value=-1),
        event(1),
        event(1, "picture", image=Summary.Image(encoded_image_string=b"x" * 1_000_000)),
        event(1, "text", tensor=make_tensor_proto("words")),
        event(1, "vector", tensor=make_tensor_proto(numpy.ones(2, numpy.float32))),
        event(1, "single", tensor=make_tensor_proto(numpy.float32(0.3))),
        event(1, "double", tensor=make_tensor_proto(numpy.float64(0.1))),
        event(1, "whole", tensor=make_tensor_proto(numpy.int64(-3))),
        event(1, "content", tensor=TensorProto(dtype=1, tensor_content=numpy.float32(2.5).tobytes())),
        event(64, "lm loss vs samples"),
        event(2, "_a\x1b\n", simple_value=0),
    )
    append(node.folder / "validation" / "events.out.tfevents.2", event(2, "epoch_loss"))
    merged = {(point["step"], name): value for point in node.end() for name, value in point.items() if name != "step"}
    first = {"loss": 0.1, "single": 0.3, "double": 0.1, "whole": -3, "content": 2.5}
    assert merged == {**{(1, name): value for name, value in first.items()}, (2, "a"): 0, (2, "val_loss"): 0.2}


def test_a_torn_record_waits_and_damaged_ones_are_passed_over(node):
    path = node.folder / "events.out.tfevents.1"
    for byte in event(1):
        assert node.look() == []
        append(path, bytes([byte]))
    flipped = bytearray(event(2))
    flipped[-5] ^= 1
    append(path, flipped, event(3), random.Random(0).randbytes(600_000), event(4), bytes(5000), event(5), event(6)[:20])
    assert curve(node.end()) == [(1, 0.1), (3, 0.3), (4, 0.4), (5, 0.5)]


def test_a_csv_file_is_followed_through_rewrites_and_a_replacement(node):
    path = node.folder / "metrics.csv"
    grown = "epoch,step,train_loss,val/loss\r\n,1,0.9,\r\n,2,0.8,\r\n0,2,,0.85\r\n"
    for text in ["step,train_loss\r\n1,0.9\r\n2,0.8\r\n", *(grown[:end] for end in range(len(grown) + 1))]:
        path.write_bytes(text.encode())
        node.look()
    path.write_bytes(b"step,train_loss\r\n3,0.7\r\n" + b"x" * 300_000 + b"\r\n4,0.6\r\n5,0.")
    points = node.end()
    assert curve(points) == [(1, 0.9), (2, 0.8), (3, 0.7), (4, 0.6)]
    assert curve(points, "val_loss") == [(2, 0.85)]


def test_one_source_gives_the_loss_and_another_completes_it(node):
    print("iter 1: loss 0.125, time 1ms", file=node)
    node.look()
    append(node.folder / "events.out.tfevents.1", event(1), event(2))
    node.look(2)
    print("iter 2: loss 0.25, time 1ms", file=node)
    append(node.folder / "events.out.tfevents.1", event(3))
    assert curve(node.end()) == [(1, 0.125), (2, 0.25), (3, 0.3)]


@pytest.mark.parametrize(
    ("line", "point"),
    [
        ("step 0 loss 0.0444", {"step": 0, "loss": 0.0444}),
        ("step=5, loss=0.3, val_loss=0.4", {"step": 5, "loss": 0.3}),
        ("iter 7 | loss: 1.2", {"step": 7, "loss": 1.2}),
        ("INFO [Step 7/20] Loss: -1E-3.", {"step": 7, "total_steps": 20, "loss": -0.001}),
        ("global_step 7 train_loss nan", {"step": 7, "loss": "nan"}),
        ("step 5 val loss 0.3", None),
        ("eval step 5 loss 0.3", None),
        ("[Validation] step 5 loss 0.3", None),
        ("step 5 loss 0.3 (test)", None),
        ("timestep 5 loss 0.3", None),
        ("Epoch 2 step 5/10 loss 0.3", None),
        ("step 5 loss 0.3ms", None),
        ("step 5 loss scale 1024", None),
        (" 50%|#  | 5/10 [00:01<00:01, 5it/s, step=5, loss=0.3]", None),
    ],
)
def test_plain_lines(node, line, point):
    print(line, file=node)
    assert node.end() == ([point] if point else [])


@pytest.mark.parametrize("part", ["step 1", "1", " ", "step 1 loss ", "(val"])
def test_a_long_plain_line_is_read_in_linear_time(part):
    began = time.process_time()
    formats.read_plain_line(f"step {part * 50_000}x loss")
    assert time.process_time() - began < 1


def test_plain_lines_report_no_step_to_the_watch_for_stalls(node):
    steps = []
    node.collector.on_step = lambda *seen: steps.append(seen)
    print("step 1 loss 0.5", file=node)
    assert curve(node.end()) == [(1, 0.5)] and steps == []


@pytest.mark.parametrize(
    ("pattern", "points"),
    [
        (r"cost (?P<train_loss>\S+)", [{"loss": 9}]),
        (r"step (?P<step>\d+) loss (?P<error>\S+)", [{"step": 1, "error": 0.5}]),
        (r"cost (?P<cost>\S+)", [{"cost": 9}, {"step": 1, "loss": 0.5}]),
    ],
)
def test_a_pattern_for_the_step_or_the_loss_turns_plain_lines_off(node, pattern, points):
    node.begin(pattern)
    print("step 1 loss 0.5 cost 9", file=node)
    assert node.end() == points


def test_plain_lines_wait_for_a_logger_that_has_not_flushed_its_loss(node):
    node.look()
    with (node.folder / "events.out.tfevents.1").open("wb") as file:
        RecordWriter(file).write(Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString())
    print("step 1 loss 9", file=node)
    assert node.look(1) == []
    append(node.folder / "events.out.tfevents.1", event(1))
    assert curve(node.end()) == [(1, 0.1)]


def test_a_file_that_came_with_the_code_does_not_silence_plain_lines(node):
    append(node.folder / "old" / "events.out.tfevents.1", event(1))
    append(node.folder / "old" / "metrics.csv", b"step,loss\n1,0.1\n")
    for path in (node.folder / "old").iterdir():
        os.utime(path, (1, 1))
    node.begin()
    print("step 1 loss 9", file=node)
    assert curve(node.end()) == [(1, 9)]


def test_a_later_source_takes_over_from_plain_lines_without_doubling_them(node):
    print("step 1 loss 9", file=node)
    node.look()
    print("iter 1: loss 0.1, time 1ms\niter 2: loss 0.2, time 1ms\nstep 3 loss 9", file=node)
    node.look(1)
    print("step 4 loss 9", file=node)
    node.look(600)
    assert curve(node.end()) == [(1, 9), (2, 0.2)]


def test_a_later_source_takes_over_from_plain_lines_that_count_faster(node):
    for line in ("step 100 loss 9", "iter 1: loss 0.1, time 1ms", "step 200 loss 9", "iter 2: loss 0.2, time 1ms"):
        print(line, file=node)
        node.look()
    assert curve(node.end()) == [(100, 9), (2, 0.2)]


def test_events_are_preferred_to_lines_that_have_no_step(node):
    node.look()
    append(node.folder / "events.out.tfevents.1", event(1))
    print({"loss": "0.1", "epoch": "1"}, file=node)
    node.look(1)
    assert curve(node.end()) == [(1, 0.1)]


def test_what_a_killed_try_printed_is_not_taken_from_its_events_again(node):
    print("iter 1: loss 0.125, time 1ms", file=node)
    node.look()
    append(node.folder / "events.out.tfevents.1", event(1), event(2))
    append(node.path, b'{"step": 1, "lo')
    node.begin(restart=1).collector.close()
    assert node.path.read_text().splitlines()[2:] == ['{"step": 1, "lo', '{"step":2,"loss":0.2}']


def test_a_folder_that_a_script_has_cleared_is_left_alone_until_the_end(node):
    shutil.rmtree(node.folder / "records")
    print("iter 1: loss 0.5, time 1ms", file=node)
    node.look()
    assert not (node.folder / "records").exists()
    assert curve(node.end()) == [(1, 0.5)]


def test_patterns_come_before_known_lines_and_share_a_lines_step(node):
    node.begin(r"iter (?P<step>\d+)", r"time (?P<loss>[\d,]+)ms(?P<absent> x)?")
    print("iter 1: loss 0.5, time \x1b[1m1,200ms", file=node)
    assert curve(node.end()) == [(1, 1200)]


def test_a_pattern_that_is_slow_on_a_flood_of_lines_still_sees_the_newest(node, monkeypatch):
    monkeypatch.setattr(budget.Budget, "is_spent", lambda _: True)
    node.begin(r"(a+)+b=(?P<loss>\d)")
    for _ in range(5000):
        node.write("a" * 60 + "\n")
    node.write("ab=3\n")
    assert node.end() == [{"loss": 3}]


def test_a_flood_is_thinned_and_keeps_its_end_and_its_validation(node, monkeypatch):
    monkeypatch.setattr(writer, "_HALVING_BYTES", 5000)
    for step in range(1, 5001):
        print(f"iter {step}: loss 2.5, time 1ms", file=node)
        if step % 500 == 7:
            print(f"step {step}: train loss 1, val loss 1", file=node)
    points = node.end()
    assert 100 < len(points) < 1000
    assert curve(points)[-1] == (5000, 2.5)
    assert [step for step, _ in curve(points, "val_loss")] == list(range(7, 5000, 500))


@pytest.mark.parametrize("source", ["log", "events", "csv"])
def test_without_cpu_time_the_end_and_the_validation_are_still_read(node, monkeypatch, source):
    monkeypatch.setattr(budget.Budget, "is_spent", lambda _: True)
    append(node.folder / "metrics.csv", b"loss,step,val_loss\n")
    for step in range(1, 1001):
        is_validation = step == 300
        if source == "log":
            node.write(f"{'validate ' if is_validation else ''}step: {step}  loss: 2\n")
        elif source == "events":
            append(node.folder / "x.tfevents.1", event(step, "val/loss" if is_validation else "loss", simple_value=2))
        else:
            append(node.folder / "metrics.csv", (b",%d,2\n" if is_validation else b"2,%d,\n") % step)
    points = node.end()
    assert len(points) < 200
    assert (curve(points)[-1], curve(points, "val_loss")) == ((1000, 2), [(300, 2)])


def test_a_wide_point_is_split_and_names_are_limited(node):
    tags = [f"{'層' * 70}{index}" for index in range(300)]
    append(node.folder / "x.tfevents.1", *(event(1, tag) for tag in [*tags, "x" * 5000, "train/loss"]))
    points = node.end()
    assert max(map(len, node.path.read_bytes().splitlines())) < 4096
    assert 150 < len({name for point in points for name in point}) <= 200
    assert curve(points) == [(1, 0.1)]


def test_a_large_folder_is_searched_in_slices_and_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_QUICK_ENTRIES_PER_FOLDER", 2)
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    for index in range(30):
        append(tmp_path / "data" / str(index) / "metrics.csv")
    looking = search.Search(str(tmp_path))
    slices = [list(looking.advance(10)) for _ in range(40)]
    assert max(map(len, slices)) < 10
    assert {os.path.basename(os.path.dirname(path)) for each in slices for path in each} == set(map(str, range(30)))


def test_spellings_of_the_losses():
    assert set(map(common_name, ["train/loss", "Loss/train", "train_loss_step", "lm loss"])) == {"loss"}
    assert set(map(common_name, ["eval_loss", "val/loss", "val_loss_epoch", "lm loss validation"])) == {"val_loss"}
    others = ["train/train_loss", "train_loss_epoch", "test_loss", "loss scale", "eval_squad_loss"]
    assert list(map(common_name, others)) == others


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"patterns": "(?P<loss>"}, "no regular expression"),
        ({"patterns": r"loss (\S+)"}, "no named group"),
        ({"patterns": r"(?<loss>\S+)"}, r"Write `\(\?P<loss>`"),
        ({"patterns": r"(?P<_try>\S+)"}, "cannot start with"),
        ({"patterns": r"a|(?P<loss>\S++)"}, "possessive"),
        ({"patterns": r"(?=(?>a))(?P<loss>\S+)"}, "atomic"),
        ({"patterns": "\bloss (?P<loss>.+)"}, "single quotes"),
        ({"minimize": True}, "not a switch"),
        ("val_loss", "as in {minimize: val_loss"),
        ({"minimize": "a", "maximize": "b"}, "only one metric"),
    ],
)
def test_wrong_settings_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        Metrics.model_validate(keys)


def test_patterns_that_only_look_wrong_are_accepted():
    patterns = (r"(?<=loss )(?P<loss>[*+\d.]+)\++", r"(?i)(?P<a>x)?(?(a)\\z|[^\w-])\b(?P=a)")
    assert Metrics.model_validate({"patterns": patterns}).patterns == patterns
