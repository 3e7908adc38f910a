"""One global batch and seed, spread over real processes in every way."""

import json
import signal

import pytest

from tests.harness.layouts import LLAMA, on
from tests.harness.rank_faults import sigkill_in_the_second_save, sigterm_in_step_3


@pytest.fixture(scope="module")
def alone(new_folder):
    folder = new_folder()
    folder.train(on(1)[0])
    return dict(folder.losses())


@pytest.mark.parametrize("parallel", [{}, {"zero": 1}, {"zero": 3}, {"tp": 2}], ids=str)
def test_two_ranks_give_the_losses_of_one(alone, folder, parallel):
    assert folder.complete(*on(2, **parallel)) == pytest.approx(alone, abs=2e-5)


def test_recomputing_changes_no_loss(alone, folder):
    folder.train({**on(1)[0], "recompute": True})
    assert dict(folder.losses()) == alone


def test_bfloat16_stays_near_float32(alone, folder):
    folder.train({**on(1)[0], "dtype": "bfloat16"})
    assert dict(folder.losses()) == pytest.approx(alone, abs=0.03)
    assert dict(folder.losses()) != pytest.approx(alone, abs=2e-5)


def test_after_sigkill_in_a_save_the_run_resumes_from_the_last_whole_checkpoint(alone, folder):
    options, ranks = on(2, zero=3)
    options["checkpoint_every"] = 2
    assert -signal.SIGKILL in dict(folder.fork(options, ranks, prepare=sigkill_in_the_second_save))
    half, whole = folder.checkpoints()
    assert (half.name, whole.name) == ("incomplete", "step-00000002")
    assert any(half.glob("*.distcp"))

    folder.metrics_file.unlink()
    folder.train(on(1)[0])
    assert dict(folder.losses()) == pytest.approx({step: alone[step] for step in alone if step > 2}, abs=2e-5)
    assert [path.name for path in folder.checkpoints()] == ["step-00000002", "step-00000006"]


def test_sigterm_saves_a_sharded_run_and_another_layout_resumes_it(alone, folder):
    assert [code for code, _ in folder.fork(*on(2, zero=1), prepare=sigterm_in_step_3)] == [143, 143]
    assert json.loads((folder.checkpoints()[-1] / "manifest.json").read_text())["step"] == 3
    assert folder.complete(*on(2, tp=2)) == pytest.approx(alone, abs=2e-5)
    assert len(folder.losses()) == LLAMA["steps"]


def test_ranks_that_tp_does_not_divide_are_refused(folder):
    ((code, error),) = folder.fork({**LLAMA, "parallel": {"tp": 2}}, ranks=1)
    assert code == 1 and "parallel.tp is 2, but the run has 1 rank" in error


@pytest.mark.parametrize(("absent", "named"), [([1, 2], "ranks 1, 2 of 3"), ([0], "rank 0 of 3")])
def test_a_peer_that_never_arrives_is_named(folder, absent, named):
    results = folder.fork({"workload": "mlp", "peer_timeout_seconds": 0.2}, ranks=3, absent=absent)
    assert len(results) == 3 - len(absent)
    for code, error in results:
        assert code == 1 and f"error: {named} did not arrive at 127.0.0.1:" in error
