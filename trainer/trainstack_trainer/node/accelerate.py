"""The command and the config with which `accelerate launch` is started on a node."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .agent import module_command, rendezvous_options
from .manifest import Manifest

PLAIN_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU")
SHARDED_TYPES = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def distributed_type(config: Mapping[str, Any]) -> str:
    # A bare NO in YAML is read as false.
    return str(config.get("distributed_type") or "NO")


def uses_torchrun(manifest: Manifest) -> bool:
    """Whether Accelerate starts the workers through torchrun. Otherwise it starts its one process itself."""
    return _type(manifest) != "NO"


def accelerate_command(manifest: Manifest, python: str, values: Mapping[str, str], scratch: Path) -> list[str]:
    """`accelerate launch` up to the program that it starts. Given a config file, it ignores the user's default one."""
    path = scratch / "accelerate.json"
    path.write_text(json.dumps(_with_deepspeed_file(_config(manifest), manifest, scratch)))
    precision = manifest.accelerate.get("mixed_precision")
    return [
        *module_command(python, "accelerate.commands.launch", scratch),
        *("--config_file", str(path)),
        *("--num_machines", values["num_nodes"]),
        *("--num_processes", str(manifest.nodes * manifest.processes_per_node)),
        *("--machine_rank", values["node_rank"]),
        *("--main_process_ip", values["master_addr"]),
        *("--main_process_port", values["master_port"]),
        *(("--mixed_precision", precision) if precision else ()),
        *("--rdzv_conf", rendezvous_options(manifest.peer_timeout_seconds)),
        *("--rdzv_backend", "static", "--max_restarts", "0", "--same_network", "--no_python"),
    ]


def device_variables(manifest: Manifest) -> dict[str, str]:
    """Variables for a run on CPUs. Without them, each process under Accelerate believes that it is the only one."""
    return {} if manifest.gpus_per_node else {"ACCELERATE_USE_CPU": "true"}


def _type(manifest: Manifest) -> str:
    """The `distributed_type` to launch with.

    Several plain processes always use MULTI_GPU, which is torchrun on any device. MULTI_CPU would start one process
    without a rank, or need mpirun.
    """
    wanted = distributed_type(manifest.accelerate.get("config") or {})
    if wanted in SHARDED_TYPES:
        return wanted
    return "MULTI_GPU" if manifest.nodes * manifest.processes_per_node > 1 else "NO"


def _with_deepspeed_file(config: dict[str, Any], manifest: Manifest, scratch: Path) -> dict[str, Any]:
    """A `deepspeed_config_file` that is not in the snapshot comes in the manifest."""
    if "deepspeed_config" not in manifest.accelerate:
        return config
    path = scratch / "deepspeed.json"
    path.write_text(json.dumps(manifest.accelerate["deepspeed_config"]))
    return {**config, "deepspeed_config": {**config["deepspeed_config"], "deepspeed_config_file": str(path)}}


def _config(manifest: Manifest) -> dict[str, Any]:
    config = dict(manifest.accelerate.get("config") or {})
    config.pop("mpirun_config", None)
    if _type(manifest) == "DEEPSPEED":
        # DeepSpeed's other launchers would connect to the other nodes and start processes there themselves.
        config["deepspeed_config"] = {
            **(config.get("deepspeed_config") or {}),
            "deepspeed_multinode_launcher": "standard",
        }
    return {
        **config,
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": _type(manifest),
        "use_cpu": not manifest.gpus_per_node,
        "gpu_ids": "all",
    }
