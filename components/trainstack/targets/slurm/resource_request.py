"""What an sbatch script asks for."""

import json
import re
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


def script_directives(script: str) -> dict[str, str]:
    return {name: value.strip('"') for name, value in re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE)}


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


def resources(job: Mapping[str, Any]) -> ResourceRequest:
    request, asked = json.loads(job["request"]), script_directives(job["script"])
    (gpus, gpu_type), vague = gpus_of(asked), sorted(asked.keys() & {"gpus-per-socket", "tres-per-task"})
    whole = ResourceRequest(
        gpus=gpus,
        uncountable=f"it asks through --{vague[0]}" if vague else "",
        gpu_type=gpu_type,
        queue=job["scheduling"].get("queue"),
        seconds=parse_duration(asked["time"]) if "time" in asked else None,
        retries=job["scheduling"]["retries"] + request["continuations"],
        priority="--priority" if "priority" in asked else -int(asked.get("nice", 0)) or None,
        images=[job["spec"]["image"]] if "image" in job["spec"] else [],
    )
    return with_visible_devices(with_manifest(whole, request["manifest"]), request["manifest"])


def capacity(queue: Mapping[str, Any]) -> Capacity:
    return Capacity({ANY_TYPE: queue["gpus"]})
