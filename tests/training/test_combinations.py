"""The layouts and options together."""

import shutil

import pytest
import torch

from tests.harness.layouts import on
from tests.harness.rank_faults import sigterm_in_step_3


@pytest.fixture(scope="module")
def alone(new_folder):
    return new_folder().complete(*on(1))


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_two_replicas_of_two_ranks_give_the_losses_of_one(alone, folder, zero):
    assert folder.complete(*on(4, tp=2, zero=zero, recompute=zero == 3)) == pytest.approx(alone, abs=2e-5)


@pytest.mark.parametrize(("ranks", "parallel"), [(4, {}), (2, {"zero": 1}), (4, {"tp": 2, "zero": 3})], ids=str)
def test_a_resumed_run_gives_exactly_the_same_losses(new_folder, ranks, parallel):
    stopped = new_folder()
    assert {code for code, _ in stopped.fork(*on(ranks, **parallel), prepare=sigterm_in_step_3)} == {143}
    assert list(dict(stopped.losses())) == [1, 2, 3]
    assert stopped.complete(*on(ranks, **parallel)) == new_folder().complete(*on(ranks, **parallel))


def test_tied_embeddings_stay_tied_from_four_sharded_ranks_to_two_replicas(new_folder):
    tied, folder = {"model": {"tied": True}}, new_folder()
    assert {code for code, _ in folder.fork(*on(4, tp=2, zero=3, **tied), prepare=sigterm_in_step_3)} == {143}
    assert folder.complete(*on(2, **tied)) == pytest.approx(new_folder().complete(*on(1, **tied)), abs=2e-5)


@pytest.mark.parametrize("parallel", [{}, {"zero": 3}, {"tp": 2}], ids=str)
def test_bfloat16_with_recomputing_stays_near_float32(alone, folder, parallel):
    losses = folder.complete(*on(2, **parallel, dtype="bfloat16", recompute=True))
    assert losses == pytest.approx(alone, abs=0.03)
    assert losses != pytest.approx(alone, abs=2e-5)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_layers_give_the_same_losses(alone, folder, tmp_path):
    options = on(2, zero=3, compile=True, recompute=True)
    assert folder.complete(*options, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) == pytest.approx(alone, abs=2e-5)
    assert any(tmp_path.rglob("*.so"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [(1, {}), (2, {}), (2, {"zero": 1}), (2, {"zero": 3}), (2, {"tp": 2}), (4, {"tp": 2, "zero": 3})],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gpus_train_stop_and_resume_as_the_cpu_does(new_folder, ranks, parallel, dtype):
    # A GPU draws other first weights, so it starts from the CPU's checkpoint.
    folder, on_gpus = new_folder(), on(ranks, **parallel, dtype=dtype, device="cuda")
    assert not folder.train(on(1)[0], stop=True)
    assert {code for code, _ in folder.fork(*on_gpus, prepare=sigterm_in_step_3)} == {143}
    expected = new_folder().complete(*on(1))
    assert folder.complete(*on_gpus) == pytest.approx(expected, abs=1e-3 if dtype == "float32" else 0.05)
