"""The variables from which PyTorch, Lightning, Accelerate and DeepSpeed learn a worker's place in the run."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from pathlib import Path

from .manifest import Manifest

# The device files of NVIDIA, AMD, Google and Intel, AWS, and Huawei.
_ACCELERATORS = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/accel*", "/dev/vfio/[0-9]*", "/dev/neuron*", "/dev/davinci*")


def rank_variables(manifest: Manifest, values: Mapping[str, str], local_rank: int) -> dict[str, str]:
    """What `init_process_group` and DeepSpeed read, under torchrun's names."""
    count = manifest.processes_per_node
    return {
        "RANK": str(int(values["node_rank"]) * count + local_rank),
        "WORLD_SIZE": str(manifest.nodes * count),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(count),
        **_node_variables(values),
    }


def torchrun_variables(
    manifest: Manifest, values: Mapping[str, str], local_rank: int, env: Mapping[str, str], scratch: Path
) -> dict[str, str]:
    """What torchrun would give this worker, with static ranks and no restarts of its own."""
    ranks = rank_variables(manifest, values, local_rank)
    return {
        **ranks,
        "ROLE_NAME": "default",
        "ROLE_RANK": ranks["RANK"],
        "ROLE_WORLD_SIZE": ranks["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # There is no agent, so rank 0 hosts the store.
        "TORCHELASTIC_ERROR_FILE": str(scratch / f"error-{local_rank}.json"),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": env.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def framework_variables(
    manifest: Manifest, values: Mapping[str, str], local_rank: int, env: Mapping[str, str]
) -> dict[str, str]:
    """What a worker gets under every launcher. A value from the run's `env` or `setup` is left as it is."""
    wanted = {"NODE_RANK": values["node_rank"]}
    if manifest.launcher == "none":
        # There is no RANK or LOCAL_RANK, from which Lightning would conclude that its processes have been started.
        wanted |= _node_variables(values)
    elif manifest.nodes * manifest.processes_per_node > 1 and _has_only_cpus(manifest, env):
        # Without this, each process under Accelerate or transformers' Trainer believes that it is the only one.
        wanted["ACCELERATE_USE_CPU"] = env.get("ACCELERATE_USE_CPU", "true")
    if "SLURM_NTASKS" in env:
        wanted |= _slurm_variables(manifest, int(values["node_rank"]), local_rank)
    return {
        name: value
        for name, value in wanted.items()
        if name not in manifest.env and env.get(name) == os.environ.get(name)
    }


def _node_variables(values: Mapping[str, str]) -> dict[str, str]:
    return {
        "GROUP_RANK": values["node_rank"],
        "GROUP_WORLD_SIZE": values["num_nodes"],
        "MASTER_ADDR": values["master_addr"],
        "MASTER_PORT": values["master_port"],
    }


def _has_only_cpus(manifest: Manifest, env: Mapping[str, str]) -> bool:
    """A run that asks for no GPUs may still have been given devices, such as by a pod's patch or with a whole node."""
    if manifest.gpus_per_node:
        return False
    if "CUDA_VISIBLE_DEVICES" in env:
        return not env["CUDA_VISIBLE_DEVICES"]
    return not any(glob.glob(pattern) for pattern in _ACCELERATORS)


def _slurm_variables(manifest: Manifest, node: int, local_rank: int) -> dict[str, str]:
    """Slurm's variables as if `srun` had started the workers. Those that we inherit count the node launchers."""
    count = 1 if manifest.launcher == "none" else manifest.processes_per_node
    tasks = {
        "SLURM_PROCID": node * count + local_rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": node,
        "SLURM_NNODES": manifest.nodes,
        "SLURM_NTASKS": manifest.nodes * count,
        "SLURM_NPROCS": manifest.nodes * count,
        "SLURM_STEP_NUM_TASKS": manifest.nodes * count,
        "SLURM_NTASKS_PER_NODE": count,
    }
    per_node = f"{count}(x{manifest.nodes})" if manifest.nodes > 1 else str(count)
    variables = {name: str(number) for name, number in tasks.items()}
    variables |= {"SLURM_TASKS_PER_NODE": per_node, "SLURM_STEP_TASKS_PER_NODE": per_node}
    if count < manifest.processes_per_node:
        # The worker is to start the node's ranks. Inside a Slurm job, Lightning does that only under this job name.
        variables["SLURM_JOB_NAME"] = "interactive"
    return variables
