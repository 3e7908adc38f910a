"""Writes the config for one try of a nanotron run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import Failure
from .placement import substitute
from .yaml_text import yaml_text

KEPT_CONFIG = "nanotron.yaml"


def write_config(given: Mapping[str, Any], values: Mapping[str, str], scratch: Path) -> Path:
    """Workers read their node's own copy, so that none meets a file that another node is still writing."""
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
        # A config may start from someone else's weights alone, but its own checkpoint is continued whole.
        settled.update(resume_checkpoint_path=folder, load_optimizer=True, load_lr_scheduler=True)
    return settled


def _has_checkpoint(folder: Path) -> bool:
    """nanotron names the step of its newest whole checkpoint in latest.txt."""
    marker = folder / "latest.txt"
    if not marker.exists():
        return False
    step = marker.read_text(errors="replace").strip()
    if not step.isdigit() or not (folder / step).is_dir():
        raise Failure(f"{marker} names {step[:40]!r}, which is no checkpoint; write a saved step there, or delete it")
    return True
