"""What an sbatch script asks for."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainstack.common.records import Record
from trainstack.common.units import parse_duration
from trainstack.planning.resource_request import (
    ResourceRequest,
    with_manifest,
    with_visible_devices,
)
from trainstack.runs.model import JobDefinition


@dataclass(frozen=True)
class SlurmRequest(Record):
    """What a job needs beside its script."""

    manifest: Mapping[str, Any]
    own_queue: str | None = None
    """`qos` or `account` if the stack makes the run's queue, which may then not be there yet."""
    continuations: int = 0
    comment: str | None = None
    """What comes before our metadata in the job's comment."""
    launcher_python: str | None = None
    """The Python that starts the launcher, if the login node should have that very one."""

    @property
    def processes_per_node(self) -> int:
        return int(self.manifest.get("processes_per_node", 1))

    @staticmethod
    def of(job: JobDefinition) -> "SlurmRequest":
        return _parsed(job.request)


@functools.lru_cache(maxsize=32)
def _parsed(request: str) -> SlurmRequest:
    """One submission reads its request half a dozen times."""
    return SlurmRequest.load(json.loads(request))


def script_directives(script: str) -> dict[str, str]:
    return {name: value.strip('"') for name, value in re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE)}


def own_dependency(asked: Mapping[str, str]) -> str:
    """The user's directive `dependency`. sbatch takes any unambiguous start of an option's name."""
    return next(
        (value for name, value in asked.items() if name.startswith("dep") and "dependency".startswith(name)), ""
    )


def gpus_of(asked: Mapping[str, str]) -> tuple[int, str | None]:
    """The most that any of the directives asks for, and the type. There is one task on each node."""
    totals, types = [0], []
    for name in asked.keys() & {"gres", "gpus", "gpus-per-node", "gpus-per-task"}:
        items = [item.removeprefix("gres/").removeprefix("gres:").split(":") for item in asked[name].split(",")]
        items = [item[1:] for item in items if item[0] == "gpu"] if name == "gres" else items
        types += [item[0] for item in items if item and not item[0].isdigit()]
        each = sum(int(item[-1]) if item and item[-1].isdigit() else 1 for item in items)
        totals.append(each * (1 if name == "gpus" else int(asked["nodes"])))
    return max(totals), types[0] if len(set(types)) == 1 else None


def resource_request(job: JobDefinition) -> ResourceRequest:
    request, asked = SlurmRequest.of(job), script_directives(job.script or "")
    (gpus, gpu_type), vague = gpus_of(asked), sorted(asked.keys() & {"gpus-per-socket", "tres-per-task"})
    whole = ResourceRequest(
        gpus=max(gpus, job.gpus),  # With `gpu_flag: none`, no directive asks for them.
        uncountable=f"it asks through --{vague[0]}" if vague else "",
        gpu_type=gpu_type,
        queue=job.scheduling.queue,
        seconds=parse_duration(asked["time"]) if "time" in asked else None,
        retries=job.scheduling.retries + request.continuations,
        priority="--priority" if "priority" in asked else -int(asked.get("nice", 0)) or None,
        images=[job.spec["image"]] if "image" in job.spec else [],
    )
    return with_visible_devices(with_manifest(whole, request.manifest), request.manifest)
