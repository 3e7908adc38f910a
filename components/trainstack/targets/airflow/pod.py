"""The pod that a node's task gets on the Kubernetes executor."""

import json
from collections.abc import Mapping
from typing import Any

from trainstack.common.records import Document
from trainstack.spec.run import RunSpec

_GPU = "nvidia.com/gpu"


def pod_override(written: Mapping[str, Any], run: RunSpec) -> Document:
    """The user's pod, with a node's GPUs, CPUs and memory wherever its first container does not name them itself."""
    spec = dict(written.get("spec") or {})
    first, *others = spec.get("containers") or [{}]
    given = first.get("resources") or {}
    sizes = {"cpu": run.cpus_per_node and f"{run.cpus_per_node:g}", "memory": str(int(run.memory_per_node or 0) or "")}
    # Kubernetes takes a limit for the request too, and refuses a request that is above it.
    requests = {name: size for name, size in sizes.items() if size and name not in (given.get("limits") or {})}
    limits = {_GPU: str(run.node_gpus)} if run.node_gpus and not _gpus(first) else {}
    merged = {key: own | (given.get(key) or {}) for key, own in (("requests", requests), ("limits", limits))}
    resources = {key: value for key, value in (given | merged).items() if value}
    # Airflow merges containers by position, and replaces the template's resources with any that are given here.
    container = {"name": "base", **first} | ({"resources": resources} if resources else {})
    return {**written, "spec": spec | {"containers": [container, *others]}}


def may_take_other_gpus(pod: Mapping[str, Any], gpus: int) -> bool:
    """Whether a pod could get any GPUs but the `gpus` that a node of its run is counted with."""
    first, *others = pod["spec"]["containers"]
    others += pod["spec"].get("initContainers") or []
    ways_round = any(word in json.dumps(pod) for word in ("NVIDIA_VISIBLE_DEVICES", "privileged", "resourceClaims"))
    return ways_round or any(map(_gpus, others)) or _gpus(first) != ({(_GPU, str(gpus))} if gpus else set())


def _gpus(container: Mapping[str, Any]) -> set[tuple[str, str]]:
    """The GPUs and slices that a container names, with their numbers."""
    resources = container.get("resources") or {}
    named = [*(resources.get("limits") or {}).items(), *(resources.get("requests") or {}).items()]
    return {(name, str(number)) for name, number in named if "gpu" in name or name.startswith("nvidia.com/")}


def has_the_shape_of_a_pod(written: Mapping[str, Any]) -> bool:
    """Whether the parts that we read are mappings and lists. The rest is for Kubernetes to judge."""
    try:
        spec = dict(**(written.get("spec") or {}))
        for container in (*(spec.get("containers") or ()), *(spec.get("initContainers") or ())):
            _gpus(container)
    except (AttributeError, TypeError):
        return False
    return written.keys() <= {"apiVersion", "kind", "metadata", "spec"}
