import json
import re

import pytest
import torch

from tests.harness.layouts import on
from tests.harness.rank_faults import hide_gpus, sigterm_in_step_3
from trainstack_trainer.learner import Learner
from trainstack_trainer.loop import PendingLoss
from trainstack_trainer.options import LlamaOptions
from trainstack_trainer.ranks import join_ranks
from trainstack_trainer.workloads import Setting, create_workload

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_step_and_its_reading_do_not_wait_for_the_gpu(tmp_path):
    workload = create_workload(LlamaOptions(dtype="bfloat16"), Setting(1, tmp_path))
    with join_ranks(torch.device("cuda", 0), timeout_seconds=60) as ranks:
        learner = Learner(workload, ranks)
        first = PendingLoss(1, learner.step(1), ranks).loss()
        torch.cuda.set_sync_debug_mode("error")
        try:
            readings = [PendingLoss(step, learner.step(step), ranks) for step in range(2, 21)]
            assert not ranks.any(False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert readings[-1].loss() < first - 0.5


@pytest.fixture(scope="module")
def on_the_cpu(new_folder):
    return new_folder().complete(*on(1))


def from_the_cpus_first_step(folder):
    """A GPU draws other first weights, so a run that is compared with the CPU's starts from its checkpoint."""
    assert not folder.train(on(1)[0], stop=True)
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "keys",
    [{"recompute": True}, {"zero": 1}, {"zero": 3, "recompute": True}, {"compile": True}, {"zero": 3, "compile": True}],
    ids=lambda keys: "+".join(keys),
)
def test_no_option_changes_the_losses(on_the_cpu, folder, keys, dtype):
    losses = from_the_cpus_first_step(folder).complete(*on(1, **keys, dtype=dtype, device="cuda"))
    assert losses == pytest.approx(on_the_cpu, abs=1e-4 if dtype == "float32" else 0.03)


@pytest.mark.parametrize("keys", [{}, {"dtype": "bfloat16"}, {"zero": 3, "model": {"tied": True}}], ids=str)
def test_a_run_that_sigterm_stopped_resumes_with_the_same_losses(new_folder, keys):
    stopped, options = new_folder(), on(1, **keys, device="cuda")
    assert [code for code, _ in stopped.fork(*options, prepare=sigterm_in_step_3)] == [143]
    assert list(dict(stopped.losses())) == [1, 2, 3]
    assert stopped.complete(*options) == pytest.approx(new_folder().complete(*options), abs=1e-5)


@pytest.mark.parametrize("zero", [0, 3])
def test_a_gpus_checkpoint_resumes_where_there_is_no_gpu(on_the_cpu, folder, zero):
    results = from_the_cpus_first_step(folder).fork(*on(1, zero=zero, device="cuda"), prepare=sigterm_in_step_3)
    assert [code for code, _ in results] == [143]
    assert folder.complete(*on(1), prepare=hide_gpus) == pytest.approx(on_the_cpu, abs=1e-4)


def test_the_profilers_trace_has_the_gpus_kernels(folder):
    folder.complete(*on(1, device="cuda", profiler_path="traces"))
    events = json.loads((folder.path / "traces" / "rank-0.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)


def test_a_step_is_timed_by_the_gpu_and_not_by_the_host_that_queued_it():
    with join_ranks(torch.device("cuda", 0), timeout_seconds=60) as ranks:
        loss = torch.ones((), device=ranks.device)
        before = PendingLoss(1, loss, ranks)
        torch.cuda._sleep(10**9)  # No GPU gets through so many cycles in 0.1 s.
        after = PendingLoss(2, loss, ranks)
        assert after.loss() == 1
        assert after.taken_at.seconds_since(before.taken_at) > 0.1


def test_a_model_that_does_not_fit_fails_in_one_line_that_has_a_remedy(folder):
    ((code, error),) = folder.fork({"workload": "llama", "device": "cuda", "model": {"ffn": 2**32}}, ranks=1)
    assert code == 1 and "Traceback" not in error
    assert re.search(r"error: rank 0 ran out of memory; lower micro_batch.*recompute.*Tried to allocate", error)
