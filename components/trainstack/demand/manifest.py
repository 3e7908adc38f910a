"""The part of a demand that is the same on every target: what the node launcher is told."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainstack.demand.credentials import exposed
from trainstack.demand.model import Demand


def with_manifest(demand: Demand, manifest: Mapping[str, Any]) -> Demand:
    entry = manifest["entry"]
    texts = {key: manifest[key] for key in ("env", "args", "setup", "packages")}
    texts |= {"command": entry.get("argv"), "params": entry.get("params")}
    found = [place for key, value in texts.items() if value for place in exposed(key, value)]
    return replace(demand, exposed=[*demand.exposed, *found])


def with_visible_devices(demand: Demand, manifest: Mapping[str, Any]) -> Demand:
    """For a scheduler that hands out GPUs by CUDA_VISIBLE_DEVICES alone, which a run could set itself."""
    chosen = [manifest["env"].get("CUDA_VISIBLE_DEVICES", "")]
    chosen += re.findall(r"""\bCUDA_VISIBLE_DEVICES=["']?([\w,-]*)""", "\n".join(manifest["setup"]))
    most = max(len([device for device in each.split(",") if device.strip() not in ("", "-1")]) for each in chosen)
    return replace(demand, gpus=max(demand.gpus, most * manifest["nodes"]))
