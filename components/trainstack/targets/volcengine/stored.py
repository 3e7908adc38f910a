"""What Pulumi's state holds for Volcengine, and what a job asks for going by that."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from trainstack.common.records import Record
from trainstack.planning.credentials import exposed
from trainstack.planning.resource_request import ResourceRequest, with_manifest
from trainstack.runs.model import JobDefinition
from trainstack.targets.volcengine.instances import KNOWN


@dataclass(frozen=True)
class VolcengineConnection(Record):
    region: str
    endpoint: str
    """Empty for the region's usual one."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """Where this machine has the jobs' mounts."""
    kind: str = "volcengine"
    project: str | None = None
    """Only with `project_only`, since a new value here would show as a change in every stack that has a project."""

    def mapping_of(self, path_on_nodes: str | Path) -> str | None:
        """The key of `paths` that a path is under."""
        path = PurePosixPath(path_on_nodes)
        return max((each for each in self.paths if path.is_relative_to(each)), key=len, default=None)

    def local_path(self, path_on_nodes: str | Path) -> Path:
        if mount := self.mapping_of(path_on_nodes):
            return Path(os.path.expanduser(self.paths[mount]), PurePosixPath(path_on_nodes).relative_to(mount))
        return Path(path_on_nodes)


@dataclass(frozen=True, kw_only=True)
class Sending(Record):
    """Where a job's bundle may be put, and what the stack has chosen. By default it travels in variables."""

    python: str = ""
    """The interpreter of the job's command. It is empty if the stack gives a command of its own."""
    through: str | None = None
    part_size: int | None = None
    trainer: bool | None = None
    folders: Mapping[str, str] = field(default_factory=dict)
    """For each mount that the job can write to, the folder for bundles on it."""
    bucket: Mapping[str, Any] | None = None
    prefix: str | None = None
    url: str | None = None
    """That of `prefix`, from the nodes."""


class HeldGpus(NamedTuple):
    total: int
    type: str | None
    doubt: str
    """Why there may be more, or empty."""


@dataclass(frozen=True, kw_only=True)
class VolcengineRequest(Record):
    body: Mapping[str, Any]
    """The CreateJob request, without what is secret or known only to the service."""
    queue: str | None = None
    own_queue: bool
    """Whether the stack makes that queue, which may then not be there yet."""
    manifest: Mapping[str, Any]
    registry: Mapping[str, str]
    """For a private image: the `username`, and as `token` the name of the secret that holds that."""
    types: Mapping[str, Mapping[str, Any]]
    """What the stack knows of the job's instance types."""
    durable: tuple[str, ...]
    """The mounts that the job can write to."""
    sending: Sending = field(default_factory=Sending)
    equal_types: tuple[str, ...] = ()
    """If the instance type is our default: the others that hold the run and have the same GPUs."""

    @classmethod
    def of(cls, job: JobDefinition) -> Self:
        return cls.load(json.loads(job.request))

    def gpus(self) -> HeldGpus:
        """A job holds whole instances. The stack's own word on a type counts only if it gives more GPUs than ours."""
        total, gpu_type, doubt = 0, None, ""
        for role in self.body["ResourceConfig"]["Roles"]:
            name, claim = role["Resource"].get("InstanceTypeId"), role["Resource"].get("FlexibleResourceClaim", {})
            told = [each for each in (self.types.get(name), name in KNOWN and vars(KNOWN[name])) if each]
            told.append({"gpus": math.ceil(claim.get("GpuCount", 0)), "gpu_type": claim.get("GpuType")})
            if name and len(told) == 1:
                doubt = f"the GPUs of instance type {name} are not known; describe it in `target.instance_types`"
            largest = max(told, key=lambda each: each["gpus"])
            total, gpu_type = total + role["Replicas"] * largest["gpus"], gpu_type or largest["gpu_type"] or None
        return HeldGpus(total, gpu_type, doubt)


def resource_request(job: JobDefinition) -> ResourceRequest:
    request = VolcengineRequest.of(job)
    gpus, resources, runtime = request.gpus(), request.body["ResourceConfig"], request.body["RuntimeConfig"]
    variables = {each["Name"]: each.get("Value") for each in runtime.get("Envs", [])}
    limit = resources.get("MaxRuntimeSeconds")
    asked = ResourceRequest(
        gpus=gpus.total,
        uncountable=gpus.doubt,
        gpu_type=gpus.type,
        queue=resources.get("ResourceQueueId") or resources.get("ResourceReservationPlanId") or request.queue,
        seconds=limit and limit + resources.get("HoldingTimeSeconds", 0),
        retries=request.body.get("RetryConfig", {}).get("MaxRetryTimes", 0),
        priority=resources.get("Priority"),
        images=list(filter(None, [runtime["Image"]["Url"]])),
        durable=any(PurePosixPath(job.output).is_relative_to(mount) for mount in request.durable),
        exposed=list(exposed("volcengine.request", variables)),
    )
    return with_manifest(asked, request.manifest)
