"""Real processes on gloo."""

import json
import os
import shutil
import signal

import pytest

LLAMA = {"workload": "llama", "steps": 20, "micro_batch": 2, "accumulation": 2, "sequence_length": 32}


def finish(processes):
    """Each rank's exit code and standard error."""
    errors = [process.communicate()[1] for process in processes]
    return [(process.returncode, error) for process, error in zip(processes, errors, strict=True)]


@pytest.fixture(scope="module")
def uninterrupted(new_folder):
    folder = new_folder()
    assert finish(folder.start(LLAMA, ranks=2)) == [(0, ""), (0, "")]
    return folder


@pytest.fixture(scope="module")
def stopped(new_folder, tmp_path_factory):
    """A run whose second rank alone got SIGTERM, twice."""
    folder = new_folder()
    # Rank 0 blocks on its first report until the pipe has a reader, so the run cannot end before the signal.
    pipe = tmp_path_factory.mktemp("pipe") / "metrics"
    os.mkfifo(pipe)
    first, second = folder.start({**LLAMA, "log_every": 1}, ranks=2, TRAINSTACK_METRICS=str(pipe))
    assert any(line.startswith("step 1/") for line in first.stdout)
    second.send_signal(signal.SIGTERM)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert any(line.startswith("stopped") for line in first.stdout)
        second.send_signal(signal.SIGTERM)
        assert finish([first, second]) == [(143, ""), (143, "")]
        folder.metrics_file.write_bytes(reader.read())
    return folder


def copy_of(folder, new_folder):
    copy = new_folder()
    shutil.copytree(folder.path, copy.path)
    return copy


def test_the_loss_falls(uninterrupted):
    steps, losses = zip(*uninterrupted.losses(), strict=True)
    assert steps == tuple(range(1, 21))
    assert losses[0] > 5.4
    assert losses[-1] < 4.2


def test_the_metrics_end_with_the_last_step_and_its_checkpoint(uninterrupted):
    *_, last_step, saved = uninterrupted.metrics()
    assert last_step.keys() == {"step", "steps", "loss", "lr", "tokens_per_second"}
    assert saved == {"step": 20, "checkpoint": str(uninterrupted.checkpoints()[-1])}


def test_one_rank_gives_the_losses_of_two(uninterrupted, folder):
    folder.train({**LLAMA, "micro_batch": 8, "accumulation": 1})
    assert dict(folder.losses()) == pytest.approx(dict(uninterrupted.losses()), abs=1e-4)


def test_sigterm_on_one_rank_saves_the_next_step(stopped):
    (checkpoint,) = stopped.checkpoints()
    assert json.loads((checkpoint / "manifest.json").read_text())["step"] == stopped.losses()[-1][0] == 2


def test_a_resumed_run_gives_exactly_the_same_losses(uninterrupted, stopped, new_folder):
    resumed = copy_of(stopped, new_folder)
    assert finish(resumed.start(LLAMA, ranks=2)) == [(0, ""), (0, "")]
    assert resumed.losses() == uninterrupted.losses()


def test_a_checkpoint_loads_on_another_number_of_ranks(uninterrupted, stopped, new_folder):
    resumed = copy_of(stopped, new_folder)
    resumed.train({**LLAMA, "micro_batch": 4})
    assert len(resumed.losses()) == 20
    assert dict(resumed.losses()) == pytest.approx(dict(uninterrupted.losses()), abs=1e-4)
