"""Finding GPUs with the real nvidia-smi, starting workers on one, and naming their failures."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.harness.shared_gpu import as_its_own_host
from trainstack_trainer.node import devices, records

pytestmark = pytest.mark.skipif(not (shutil.which("nvidia-smi") and devices.real_gpus()), reason="needs a GPU")
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")

SEEN = "'GPU-' + str(torch.cuda.get_device_properties(0).uuid), torch.cuda.get_device_name(0)"


@pytest.fixture
def gpu():
    devices._installed.cache_clear()
    return devices.real_gpus()[0]


@pytest.mark.parametrize("item", ["{index}", "{uuid}", "{uuid:.12}", "{index},-1", "-1,{index}", "GPU-none", ""])
def test_we_see_the_gpus_that_cuda_sees(gpu, monkeypatch, item):
    for name, value in {**devices.DEVICE_ORDER, "CUDA_VISIBLE_DEVICES": item.format(**vars(gpu))}.items():
        monkeypatch.setenv(name, value)
    source = f"import json, torch; print(json.dumps([[{SEEN}]] if torch.cuda.is_available() else []))"
    seen = json.loads(subprocess.check_output([sys.executable, "-c", source]))
    assert [[each.uuid, each.name] for each in devices.real_gpus()] == seen


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "direct"])
def test_the_built_in_trainer_takes_the_gpu_that_the_node_was_given(run, gpu, launcher):
    options = {"workload": "mlp", "steps": 2}
    run.set(entry={"kind": "trainer", "options": options}, launcher=launcher, gpus_per_node=1)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 0, run.log()
    assert "1 rank(s) on cuda" in run.log()
    assert run.metrics()["step"] == 2


@pytest.mark.parametrize("without_agent", [False, True])
def test_a_script_reduces_over_nccl(run, gpu, without_agent):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(total := torch.ones(3, device="cuda"))
        json.dump(total.tolist(), open("total", "w"))
        dist.destroy_process_group()
    """
    run.script(source, launcher="torchrun", without_agent=without_agent, gpus_per_node=1)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 0, run.log()
    assert run.read("total") == [1, 1, 1]


def test_accelerate_computes_on_the_gpu_in_the_runs_precision(run, gpu):
    source = f"""
        import accelerate, torch
        own = accelerate.Accelerator()
        with own.autocast():
            out = torch.nn.Linear(2, 2).to(own.device)(torch.ones(2, device=own.device))
        json.dump([out.device.type, str(out.dtype), {SEEN}], open("seen", "w"))
    """
    options = {"mixed_precision": "bf16", "config": {"gpu_ids": "6,7", "use_cpu": True}}
    run.script(source, launcher="accelerate", gpus_per_node=1, accelerate=options)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 0, run.log()
    assert run.read("seen") == ["cuda", "torch.bfloat16", gpu.uuid, gpu.name]


def test_accelerate_is_given_the_fsdp_of_a_config_file(run, gpu):
    source = """
        import accelerate, torch
        own, model = accelerate.Accelerator(), torch.nn.Sequential(torch.nn.Linear(2, 2))
        model, optimizer = own.prepare(model, torch.optim.AdamW(model.parameters()))
        own.backward(model(torch.ones(2, device=own.device)).sum())
        optimizer.step()
        json.dump([type(model).__name__, model[0].weight.device.type], open("seen", "w"))
        own.end_training()
    """
    config = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2, "fsdp_reshard_after_forward": True}}
    run.script(source, launcher="accelerate", gpus_per_node=1, accelerate={"config": config})
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 0, run.log()
    assert run.read("seen") == ["FSDPSequential", "cuda"]


@needs_deepspeed
@pytest.mark.parametrize("without_agent", [False, True])
def test_deepspeed_finds_its_rank(run, gpu, without_agent):
    source = """
        import deepspeed, torch
        model, config = torch.nn.Linear(2, 2), {"train_batch_size": 1, "zero_optimization": {"stage": 2}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        engine.backward(engine(torch.ones(1, 2, device=engine.device)).sum())
        engine.step()
        json.dump([engine.global_rank, engine.world_size, engine.device.type, engine.global_steps], open("seen", "w"))
    """
    run.script(source, launcher="torchrun", without_agent=without_agent, gpus_per_node=1)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 0, run.log()
    assert run.read("seen") == [0, 1, "cuda", 1]


@needs_deepspeed
def test_accelerate_is_given_the_deepspeed_of_a_config_file(run, gpu):
    source = """
        import accelerate, torch
        own, model = accelerate.Accelerator(), torch.nn.Linear(2, 2)
        data = torch.utils.data.DataLoader(torch.ones(1, 2))
        model, _, data = own.prepare(model, torch.optim.AdamW(model.parameters()), data)
        own.backward(model(next(iter(data))).sum())
        json.dump([type(model).__name__, model.zero_optimization_stage(), model.global_steps], open("seen", "w"))
        own.end_training()
    """
    config = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2, "gradient_accumulation_steps": 1}}
    run.script(source, launcher="accelerate", gpus_per_node=1, accelerate={"config": config})
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 0, run.log()
    assert run.read("seen") == ["DeepSpeedEngine", 2, 1]


@pytest.mark.parametrize("without_agent", [False, True])
def test_running_out_of_gpu_memory_is_named(run, gpu, without_agent):
    source = "import torch\ntorch.empty(2**40, device='cuda')"
    run.script(source, launcher="torchrun", without_agent=without_agent, gpus_per_node=1)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 1
    assert run.record().cause == records.GPU_MEMORY
    assert "train.py, line 3" in run.record().error


def test_an_assertion_in_a_kernel_is_named_although_nccl_aborts_the_rank(run, gpu):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(total := torch.ones(3, device="cuda"))
        dist.all_reduce(total[torch.tensor([7], device="cuda")])
        torch.cuda.synchronize()
    """
    run.script(source, launcher="torchrun", without_agent=True, gpus_per_node=1)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) != 0
    assert run.record().cause is None, run.log()
    assert "device-side assert" in run.record().error, run.log()


def test_an_error_of_nccl_that_is_the_scripts_own_is_not_blamed_on_a_lost_peer(run, gpu):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(3, device="cuda:0"))
    """
    run.script(source, launcher="torchrun", without_agent=True, gpus_per_node=1, processes_per_node=2)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid, "NCCL_SOCKET_IFNAME": "lo"}) != 0
    assert run.record().cause is None, run.log()
    assert "NCCL error" in run.record().error, run.log()


def test_a_rank_that_waits_for_a_hung_kernel_is_traced_and_killed(run, gpu):
    source = """
        import torch
        torch.ones(1, device="cuda")
        torch.cuda._sleep(10**12)
        torch.cuda.synchronize()
    """
    run.script(source, launcher="torchrun", without_agent=True, gpus_per_node=1, stall_timeout_seconds=20)
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": gpu.uuid}) == 1
    assert run.record().cause == records.STALL
    assert "is in `synchronize` (train.py:6)" in run.record().error, run.log()


NODES = """
import datetime, torch, torch.distributed as dist
def load_data():
    {fault}
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds={timeout}))
for step in range(1, 6):
    if (step, dist.get_rank()) == (4, 1):
        load_data()
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    print(f"step: {{step}} loss: {{total.item()}}")
dist.destroy_process_group()
"""


def start_nodes(run, gpu, fault, timeout=600, nodes=2, **keys):
    source = NODES.format(fault=fault, timeout=timeout)
    run.script(source, **{"launcher": "torchrun", "without_agent": True, "nodes": nodes, "gpus_per_node": 1, **keys})
    # After an error, PyTorch would wait a minute for its diagnostics before it ends the rank.
    env = {"CUDA_VISIBLE_DEVICES": gpu.uuid, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    return [run.start(node, env | as_its_own_host(node)) for node in range(nodes)]


@pytest.mark.parametrize("keys", [{}, {"without_agent": False}, {"launcher": "accelerate"}], ids=str)
def test_two_nodes_reduce_over_nccl(run, gpu, keys):
    assert [node.wait() for node in start_nodes(run, gpu, "pass", **keys)] == [0, 0], run.log(0) + run.log(1)
    assert (run.metrics()["step"], run.metrics()["loss"]) == (5, 2)


def test_a_crash_is_blamed_and_not_the_rank_that_waited_for_it_in_nccl(run, gpu):
    assert all(node.wait() for node in start_nodes(run, gpu, "raise KeyError('lr')"))
    first = records.first_failure(run.records())
    assert first.node == 1 and "KeyError: 'lr'" in first.error, run.log(0) + run.log(1)


def test_a_hang_is_blamed_and_not_the_ranks_that_wait_for_it_in_nccl(run, gpu):
    """The others wait in `item()`, which looks like any other line, so only their number tells them apart."""
    nodes = start_nodes(run, gpu, "time.sleep(600)", nodes=3, stall_timeout_seconds=40)
    assert [node.wait() for node in nodes] == [1, 1, 1]
    first = records.first_failure(run.records())
    assert first.cause == records.STALL
    assert first.culprit.startswith("rank 1 ") and "load_data" in first.culprit, first.culprit


def test_a_rank_that_nccl_aborts_because_another_has_gone_has_lost_a_peer(run, gpu):
    first, _ = start_nodes(run, gpu, "os._exit(0)")
    assert first.wait() != 0
    assert run.records()[0].cause == records.PEER, run.log(0)


def test_a_timeout_of_nccl_names_the_rank_that_never_arrived(run, gpu):
    first, _ = start_nodes(run, gpu, "time.sleep(600)", timeout=20)
    assert first.wait() != 0
    record = run.records()[0]
    assert record.cause == records.PEER, run.log(0)
    assert record.culprit.startswith("rank 1 ") and "load_data" in record.culprit, run.log(0)
