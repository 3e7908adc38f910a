"""What the requests to Volcengine ask for. A job holds whole instances, however few of their GPUs it uses."""

import json
import math
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from trainstack.planning.credentials import exposed
from trainstack.planning.resource_request import ANY_TYPE, Capacity, ResourceRequest, with_manifest
from trainstack.targets.volcengine.instances import KNOWN


def gpus_of(request: Mapping[str, Any]) -> tuple[int, str | None, str]:
    """The GPUs, their type, and why there may be more. A stack's own word on a type counts only if it is larger."""
    total, gpu_type, doubt = 0, None, ""
    for role in request["body"]["ResourceConfig"]["Roles"]:
        name, claim = role["Resource"].get("InstanceTypeId"), role["Resource"].get("FlexibleResourceClaim", {})
        told = [each for each in (request["types"].get(name), name in KNOWN and vars(KNOWN[name])) if each]
        told.append({"gpus": math.ceil(claim.get("GpuCount", 0)), "gpu_type": claim.get("GpuType")})
        if name and len(told) == 1:
            doubt = f"the GPUs of instance type {name} are not known; describe it in `target.instance_types`"
        largest = max(told, key=lambda each: each["gpus"])
        total, gpu_type = total + role["Replicas"] * largest["gpus"], gpu_type or largest["gpu_type"] or None
    return total, gpu_type, doubt


def resources(job: Mapping[str, Any]) -> ResourceRequest:
    request = json.loads(job["request"])
    (gpus, gpu_type, doubt), body = gpus_of(request), request["body"]
    resources, runtime = body["ResourceConfig"], body["RuntimeConfig"]
    variables = {each["Name"]: each.get("Value") for each in runtime.get("Envs", [])}
    asked = ResourceRequest(
        gpus=gpus,
        uncountable=doubt,
        gpu_type=gpu_type,
        queue=resources.get("ResourceQueueId") or resources.get("ResourceReservationPlanId") or request["queue"],
        seconds=resources.get("MaxRuntimeSeconds")
        and resources["MaxRuntimeSeconds"] + resources.get("HoldingTimeSeconds", 0),
        retries=body.get("RetryConfig", {}).get("MaxRetryTimes", 0),
        priority=resources.get("Priority"),
        images=list(filter(None, [runtime["Image"]["Url"]])),
        durable=any(PurePosixPath(job["output"]).is_relative_to(mount) for mount in request["durable"]),
        exposed=list(exposed("volcengine.request", variables)),
    )
    return with_manifest(asked, request["manifest"])


def capacity(queue: Mapping[str, Any]) -> Capacity:
    return Capacity({queue.get("gpu_type") or ANY_TYPE: queue["gpus"]})
