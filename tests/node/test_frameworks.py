"""The real Lightning and Accelerate find their ranks on two nodes."""

import sys

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
LIGHTNING = """
import os

def fit():
    import torch.distributed as dist
    from lightning import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    shape = {"devices": "TRAINSTACK_PROCESSES_PER_NODE", "num_nodes": "TRAINSTACK_NUM_NODES"}
    shape = {key: int(os.environ[name]) for key, name in shape.items()}
    trainer = Trainer(accelerator="cpu", strategy="ddp", max_steps=2, barebones=True, **shape)
    trainer.fit(BoringModel())
    print(f"rank {trainer.global_rank} of {trainer.world_size}", flush=True)
    # Now and then a thread of gloo aborts the process while Python shuts down, so the script ends before that.
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)

if __name__ == "__main__":
    fit()
"""


def finish_two_nodes(run):
    nodes = [run.set(nodes=2, env=LOOPBACK).start(node, {"CUDA_VISIBLE_DEVICES": ""}) for node in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], run.log(0) + run.log(1)


def test_lightning_under_direct(run):
    finish_two_nodes(run.script(LIGHTNING, launcher="direct"))
    assert "rank 1 of 2" in run.lines(1)


def test_lightning_starts_its_own_ranks_from_a_function_inside_a_slurm_step(run):
    run.set(entry={"kind": "function", "name": "fit", "source": LIGHTNING}, processes_per_node=2, env=LOOPBACK)
    assert run.finish(env={"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_JOB_NAME": "a"}) == 0, run.log()
    assert "rank 0 of 2" in run.log() and "rank 1 of 2" in run.log()


def test_accelerate_under_the_default(run):
    source = """
        from accelerate import Accelerator
        own = Accelerator()
        own.wait_for_everyone()
        print(f"rank {own.process_index} of {own.num_processes}")
        own.end_training()
    """
    finish_two_nodes(run.script(source, launcher="torchrun", without_agent=True))
    assert "rank 1 of 2" in run.lines(1)
