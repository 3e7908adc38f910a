"""What a DAG asks for."""

import json
from collections.abc import Mapping
from typing import Any

from trainstack.planning.resource_request import (
    ANY_TYPE,
    Capacity,
    ResourceRequest,
    with_manifest,
    with_visible_devices,
)


def resources(job: Mapping[str, Any]) -> ResourceRequest:
    request = json.loads(job["request"])
    told, settings = request["manifest"], request["settings"]
    asked = ResourceRequest(
        gpus=told["nodes"] * told["gpus_per_node"],
        uncountable="its `executor_config` may ask for more" * ("executor_config" in settings["NODE_TASKS"]),
        gpu_type=settings["GPU_TYPE"],
        queue=job["scheduling"].get("queue"),
        seconds=told["limits"]["seconds"],
        retries=settings["RETRIES"],
        priority=settings["FIRST_NODE"]["priority_weight"] or None,
    )
    return with_visible_devices(with_manifest(asked, told), told)


def capacity(queue: Mapping[str, Any]) -> Capacity:
    return Capacity({ANY_TYPE: queue["gpus"]})
