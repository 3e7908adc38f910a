"""What the local target's resources ask for."""

import json
from collections.abc import Mapping
from typing import Any

from trainstack.common.units import parse_duration
from trainstack.planning.resource_request import (
    ANY_TYPE,
    Capacity,
    ResourceRequest,
    with_manifest,
    with_visible_devices,
)


def resources(job: Mapping[str, Any]) -> ResourceRequest:
    """Emulated GPUs count, and so does the image, so that a rehearsal meets the same rules as the real run."""
    request, scheduling = json.loads(job["request"]), job["scheduling"]
    asked = ResourceRequest(
        gpus=request["gpus"],
        gpu_type=scheduling.get("gpu_type"),
        queue=request["queue"],
        seconds=parse_duration(scheduling["time_limit"]) if "time_limit" in scheduling else None,
        retries=scheduling["retries"],
        priority=request["priority"] or None,
        images=[job["spec"]["image"]] if "image" in job["spec"] else [],
    )
    return with_visible_devices(with_manifest(asked, request["manifest"]), request["manifest"])


def capacity(queue: Mapping[str, Any]) -> Capacity:
    return Capacity({queue.get("gpu_type") or ANY_TYPE: queue["gpus"]})
