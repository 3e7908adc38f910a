import pytest
import torch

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
