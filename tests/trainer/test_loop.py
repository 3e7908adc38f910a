"""Validation, schedules, going on from another run, and runs that go wrong."""

import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch

from tests.harness.layouts import on
from trainstack_trainer import activity
from trainstack_trainer.errors import TrainerError
from trainstack_trainer.learner import Learner
from trainstack_trainer.loop import PendingLoss
from trainstack_trainer.options import LlamaOptions
from trainstack_trainer.schedule import Schedule
from trainstack_trainer.workloads.llama import LlamaWorkload

WINDOW = 17


def write_tokens(path, windows, seed=0, below=32):
    np.random.default_rng(seed).integers(below, size=windows * WINDOW, dtype=np.uint16).tofile(path)
    return str(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokens")
    return {"data": write_tokens(root / "train.ds", 200), "val_data": write_tokens(root / "val.ds", 5, seed=1)}


@pytest.fixture
def llama(files):
    return {"workload": "llama", "data": files["data"], "sequence_length": WINDOW - 1, "micro_batch": 2}


def reported(folder, name):
    return {line["step"]: line[name] for line in folder.metrics() if name in line}


def saved_steps(folder):
    return [int(path.name.removeprefix("step-")) for path in folder.checkpoints() if path.name.startswith("step-")]


@pytest.fixture(scope="module")
def validated(new_folder, files):
    folder = new_folder()
    folder.train(on(1, eval_every=4, **files)[0])
    return folder


def test_validation_ends_at_the_last_step_and_changes_no_loss(validated, folder, files):
    folder.train(on(1, data=files["data"])[0])
    assert validated.losses() == folder.losses()
    assert list(reported(validated, "val_loss")) == [4, 6]
    assert not reported(folder, "val_loss")


@pytest.mark.parametrize("parallel", [{}, {"zero": 1}, {"zero": 3}, {"tp": 2}], ids=str)
def test_every_layout_gives_one_val_loss_although_the_shares_are_uneven(validated, folder, files, parallel):
    losses = folder.complete(*on(2, eval_every=4, **files, **parallel))
    assert losses == pytest.approx(dict(validated.losses()), abs=2e-5)
    assert reported(folder, "val_loss") == pytest.approx(reported(validated, "val_loss"), abs=2e-5)


def test_val_loss_is_the_mean_over_the_held_out_tokens(folder, llama, files):
    """Without a learning rate, one step on all of the same windows measures the same thing."""
    folder.train({**llama, "data": files["val_data"], "micro_batch": 5, "steps": 1, "lr": 0.0}, "trained")
    folder.train({**llama, **files, "steps": 1, "lr": 0.0}, "validated")
    assert reported(folder, "val_loss")[1] == pytest.approx(folder.losses()[0][1], abs=1e-5)


def test_the_best_step_is_saved_although_no_checkpoint_is_due(folder, llama, tmp_path):
    unlike = write_tokens(tmp_path / "val.ds", 4, below=256)
    options = {**llama, "val_data": unlike, "steps": 6, "eval_every": 2, "keep_checkpoints": 1, "lr": 0.02}
    folder.train(options)
    scores = reported(folder, "val_loss")
    assert scores[2] < scores[4] < scores[6] and saved_steps(folder) == [2, 6]
    folder.metrics_file.unlink()
    folder.train(options)
    assert reported(folder, "val_loss") == {6: scores[6]}


def test_a_stop_saves_without_validating_and_the_next_try_makes_up_for_it(folder, llama, files):
    options = {**llama, **files, "steps": 2, "eval_every": 1}
    assert not folder.train(options, stop=True)
    assert saved_steps(folder) == [1] and not reported(folder, "val_loss")
    folder.train(options)
    assert list(reported(folder, "val_loss")) == [1, 2]


def test_validating_rewrites_a_file_for_the_launcher_to_see(folder, llama, files, monkeypatch):
    seen, scores = [], LlamaWorkload.scores
    path = folder.path / "activity.txt"

    def watched(*arguments):
        seen.append(path.read_text() if path.exists() else "")
        path.unlink(missing_ok=True)
        return scores(*arguments)

    monkeypatch.setattr(activity, "_LEAST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(LlamaWorkload, "scores", watched)
    folder.train({**llama, **files, "steps": 1})
    assert seen[1:] == ["validating\n"] * 2 and not path.exists()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {1: 0.1, 10: 1.0, 90: 1.0, 95: 0.55, 100: 0.1}),
        ({"decay_steps": 0}, {100: 1.0}),
        ({"decay_steps": 100, "warmup_steps": 50, "min_lr": 0.0}, {25: 0.5, 50: 1.0, 75: 0.5, 100: 0.0}),
    ],
)
def test_warm_up_stable_decay(keys, expected):
    schedule = Schedule.of(asdict(LlamaOptions(steps=100, lr=1.0, schedule="wsd", **keys)))
    assert {step: schedule.rate(step) for step in expected} == pytest.approx(expected)


def continuing(source, new_folder):
    """The folder as `continue_from` leaves it for the workers."""
    folder = new_folder()
    shutil.copytree(source.path, folder.path)
    folder.metrics_file.unlink()
    (folder.path / "checkpoints" / "source").rename(folder.path / "checkpoints" / "run")
    return folder


@pytest.mark.parametrize(("decay_steps", "first_step"), [(0, 11), (3, 8)])
def test_more_steps_equal_one_longer_run(folder, new_folder, llama, capsys, decay_steps, first_step):
    wsd = {**llama, "schedule": "wsd", "checkpoint_every": 1, "keep_checkpoints": 1}
    folder.train({**wsd, "steps": 10, "decay_steps": decay_steps}, "source")
    longer, more = new_folder(), continuing(folder, new_folder)
    longer.train({**wsd, "steps": 20, "checkpoint_every": 0, "warmup_steps": 1})
    assert not more.train({**wsd, "steps": 20}, stop=True)
    more.train({**wsd, "steps": 20, "checkpoint_every": 0})
    assert more.losses() == longer.losses()[first_step - 1 :]
    assert "jumps" not in capsys.readouterr().out


def test_a_jump_in_the_learning_rate_is_announced(folder, new_folder, llama, capsys):
    folder.train({**llama, "steps": 4}, "source")
    continuing(folder, new_folder).train({**llama, "steps": 8})
    assert "warning: the learning rate jumps from 3.00e-04 to 1.13e-03 at step 5" in capsys.readouterr().out


def test_another_batch_size_neither_repeats_nor_skips_a_window(folder, new_folder, llama, monkeypatch):
    drawn, batch = [], LlamaWorkload.batch

    def watched(*arguments):
        drawn.append((found := batch(*arguments))[0])
        return found

    monkeypatch.setattr(LlamaWorkload, "batch", watched)
    folder.train({**llama, "steps": 2}, "source")
    more = continuing(folder, new_folder)
    more.train({**llama, "steps": 4, "micro_batch": 3}, stop=True)
    drawn.pop()  # The batch that was fetched ahead.
    more.train({**llama, "steps": 4, "micro_batch": 3})
    new_folder().train({**llama, "steps": 1, "micro_batch": 10})
    assert torch.equal(torch.cat(drawn[:-1]), drawn[-1])


def test_other_data_is_read_from_its_start(folder, new_folder, llama, files):
    frozen = {**llama, "lr": 0.0}
    folder.train({**frozen, "steps": 1}, "source")
    more, fresh = continuing(folder, new_folder), new_folder()
    more.train({**frozen, "steps": 2, "data": files["val_data"]})
    fresh.train({**frozen, "steps": 1, "data": files["val_data"]})
    assert more.losses() == [(2, fresh.losses()[0][1])]


def test_a_run_that_diverges_fails_and_keeps_its_sound_checkpoint(folder, llama, capsys):
    options = {**llama, "steps": 8, "lr": 30, "checkpoint_every": 1, "keep_checkpoints": 1, "log_every": 100}
    with pytest.raises(TrainerError, match=r"has diverged: its loss went from 5\.\d+ to about .*lr below 30"):
        folder.train(options)
    assert saved_steps(folder) == [1]
    assert "warning: the run has diverged" in capsys.readouterr().out


@pytest.mark.parametrize("spike", [{3, 4, 5, 6}, {12}], ids=["recovers", "one hard batch"])
def test_a_spike_does_not_fail_a_run(folder, llama, monkeypatch, spike):
    steps, loss = iter(range(1, 13)), LlamaWorkload.loss
    monkeypatch.setattr(LlamaWorkload, "loss", lambda *arguments: loss(*arguments) + 50 * (next(steps) in spike))
    assert folder.train({**llama, "steps": 12, "checkpoint_every": 3})
    assert saved_steps(folder) == [9, 12]


@pytest.mark.parametrize("rise", [0, 2])
def test_a_run_that_ends_worse_than_it_began_says_so(folder, llama, monkeypatch, capsys, rise):
    steps, loss = iter(range(3)), LlamaWorkload.loss
    monkeypatch.setattr(LlamaWorkload, "loss", lambda *arguments: loss(*arguments) + rise * next(steps))
    assert folder.train({**llama, "steps": 3})
    assert ("warning: the loss began at 5." in capsys.readouterr().out) == bool(rise)


def test_a_bad_token_on_one_rank_makes_all_save_and_fail(folder, llama, tmp_path):
    tokens = np.zeros(2000 * WINDOW, np.uint16)
    tokens[1950 * WINDOW] = 999
    tokens.tofile(tmp_path / "bad.ds")
    options = {**llama, "data": str(tmp_path / "bad.ds"), "steps": 8, "micro_batch": 125, "model": {"layers": 1}}
    for code, error in folder.fork(options, ranks=2):
        assert code == 1 and "999" in error and "Traceback" not in error
    assert saved_steps(folder) == [folder.losses()[-1][0]]


def test_bad_held_out_data_loses_no_step(folder, llama, tmp_path):
    tokens = np.zeros(2000 * WINDOW, np.uint16)
    tokens[1950 * WINDOW :] = 999
    tokens.tofile(tmp_path / "val.ds")
    with pytest.raises(TrainerError, match="999"):
        folder.train({**llama, "val_data": str(tmp_path / "val.ds"), "steps": 5, "eval_every": 2, "micro_batch": 64})
    assert saved_steps(folder) == [2]


def test_a_loss_that_arrives_late_is_reported_without_waiting_for_the_next_logged_step(folder, monkeypatch):
    step, reported_before = Learner.step, {}

    def watched(self, number):
        reported_before[number] = list(reported(folder, "loss")) if folder.metrics_file.exists() else []
        return step(self, number)

    monkeypatch.setattr(Learner, "step", watched)
    # As on a GPU, which finishes a step while the host queues the next.
    monkeypatch.setattr(PendingLoss, "ready", property(lambda self: self.step < max(reported_before)))
    assert folder.train({"workload": "mlp", "steps": 10, "log_every": 5})
    assert (reported_before[6], reported_before[7]) == ([], [5])
