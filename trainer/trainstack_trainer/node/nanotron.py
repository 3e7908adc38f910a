"""Writes the YAML config for one try of a nanotron run."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .errors import Failure
from .placement import substitute

KEPT_CONFIG = "nanotron.yaml"
_SPECIAL_WORDS = {"yes", "no", "on", "off", "true", "false", "null"}


def write_config(given: Mapping[str, Any], values: Mapping[str, str], scratch: Path) -> Path:
    """Write the config and return its path. Each node has a copy, so that no worker reads a half-written file."""
    config = substitute(given, values)
    config["checkpoints"] = _checkpoints(config["checkpoints"], values["output"])
    text, path = yaml_text(config), scratch / KEPT_CONFIG
    path.write_text(text, encoding="ascii")
    if values["node_rank"] == "0":
        Path(values["output"], KEPT_CONFIG).write_text(text, encoding="ascii")
    return path


def _checkpoints(section: Mapping[str, Any], output: str) -> dict[str, Any]:
    folder = os.path.join(output, section["checkpoints_path"])
    settled = {**section, "checkpoints_path": folder}
    if _has_checkpoint(Path(folder)):
        # A config may start from someone else's weights alone, but its own checkpoint resumes with optimizer and
        # schedule.
        settled.update(resume_checkpoint_path=folder, load_optimizer=True, load_lr_scheduler=True)
    return settled


def _has_checkpoint(folder: Path) -> bool:
    """Whether there is a checkpoint to resume from. nanotron names its newest complete one in latest.txt."""
    marker = folder / "latest.txt"
    if not marker.exists():
        return False
    step = marker.read_text(errors="replace").strip()
    if not step.isdigit() or not (folder / step).is_dir():
        raise Failure(f"{marker} names {step[:40]!r}, which is no checkpoint; write a saved step there, or delete it")
    return True


def yaml_text(document: Mapping[str, Any]) -> str:
    """A JSON value as YAML. JSON text will not do, although it is YAML: PyYAML reads its `1e-08` as a string."""
    return "".join(f"{line}\n" for line in _lines(document))


def _lines(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        items = [(f"{_text(key)}:", item) for key, item in value.items()]
    else:
        items = [("-", item) for item in value]
    for lead, item in items:
        if isinstance(item, (Mapping, list)) and item:
            yield lead
            yield from (f"  {line}" for line in _lines(item))
        else:
            yield f"{lead} {_scalar(item)}"


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return _text(value)
    text = json.dumps(value)
    return text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text


def _text(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) and text.lower() not in _SPECIAL_WORDS:
        return text
    # Python's escapes are all YAML's too, and unlike JSON's they keep a character beyond U+FFFF whole.
    return '"' + text.encode("unicode_escape").decode("ascii").replace('"', '\\"') + '"'
