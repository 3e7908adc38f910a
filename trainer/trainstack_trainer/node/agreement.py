"""One answer for all the nodes of a try, through the output folder. The first node to ask decides, and none waits."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import records
from .manifest import Manifest

FORMAT = 1
_ANSWER = "answer.json"


def agree(manifest: Manifest, values: Mapping[str, str], topic: str, decide: Callable[[], Any]) -> Any:
    """The JSON value that `decide` gave on the first node of this try to get here.

    Each try has a numbered folder, with the answer and a file for each node that has taken it. A scheduler may give two
    tries the same `restart`, so the number is our own.
    """
    if manifest.nodes == 1:
        return decide()
    node = int(values["node_rank"])
    rounds = records.record_path(manifest.output, manifest.fingerprint, node).with_name(topic)
    rounds.mkdir(parents=True, exist_ok=True)
    this_try = [values[name] for name in ("restart", "master_addr", "master_port")]
    number = max((int(name) for name in os.listdir(rounds) if name.isdecimal()), default=0)
    if not _is_open(rounds / str(number), manifest, this_try, node):
        number += 1
        stored = {"format": FORMAT, "try": this_try, "node": node, "started": _start_of(manifest, node)}
        _offer(rounds / str(number), {**stored, "answer": decide()})
    (rounds / str(number) / f"node-{node}").touch()
    return json.loads((rounds / str(number) / _ANSWER).read_bytes())["answer"]


def _is_open(folder: Path, manifest: Manifest, this_try: list[str], node: int) -> bool:
    """Whether the folder is of this try. It is not if we have taken its answer before, or its author's try is over."""
    try:
        stored = json.loads((folder / _ANSWER).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    if stored["format"] != FORMAT or stored["try"] != this_try or (folder / f"node-{node}").exists():
        return False
    return bool(stored["started"] == _start_of(manifest, stored["node"]))


def _start_of(manifest: Manifest, node: int) -> float | None:
    """When the node's latest try began, or None if that has failed or was stopped."""
    found = records.read_records(manifest.output, manifest.fingerprint)
    return next((each.started for each in found if each.node == node and each.state in ("running", "completed")), None)


def _offer(folder: Path, stored: Mapping[str, Any]) -> None:
    """Makes the folder with its answer in one step, unless another node has."""
    draft = folder.with_name(f".{folder.name}.{os.urandom(6).hex()}")
    draft.mkdir()
    try:
        (draft / _ANSWER).write_text(json.dumps(stored), encoding="ascii")
        draft.rename(folder)
    except OSError:
        if not (folder / _ANSWER).exists():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
