"""From the manifest's entry to a worker's argument list."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import Failure
from .manifest import Manifest
from .placement import substitute

_SOURCE_MODULE = "trainstack_function"
_CALLER = """\
from trainstack_trainer.node.call import main

if __name__ == "__main__":
    main({path!a})
"""


def worker_command(manifest: Manifest, values: Mapping[str, str], python: str, scratch: Path) -> list[str]:
    try:
        start = _entry_command({**manifest.entry, "secrets": manifest.secrets}, values, python, scratch)
    except KeyError as error:
        raise Failure(f"the manifest's entry has no {error}") from None
    return [*start, *substitute(manifest.args, values)]


def _entry_command(entry: Mapping[str, Any], values: Mapping[str, str], python: str, scratch: Path) -> list[str]:
    kind = entry["kind"]
    if kind == "script":
        return [python, _script(substitute(entry["path"], values))]
    if kind == "module":
        return [python, "-m", entry["name"]]
    if kind == "function":
        return [python, str(_write_call(entry, values, scratch))]
    if kind == "trainer":
        return [python, "-m", "trainstack_trainer", json.dumps(substitute(entry.get("options") or {}, values))]
    if kind == "nanotron":
        from .nanotron import KEPT_CONFIG

        return [python, _script(entry["path"]), "--config-file", str(scratch / KEPT_CONFIG)]
    if kind != "command":
        raise Failure(f"the entry's kind is {kind!r}; expected script, module, function, command, trainer or nanotron")
    if not entry["argv"]:
        raise Failure("the entry's command is empty")
    return list(substitute(entry["argv"], values))


def _script(path: str) -> str:
    if not os.path.exists(path):
        raise Failure(f"the script {path!r} does not exist" + ("" if os.path.isabs(path) else f" in {os.getcwd()}"))
    return f"./{path}" if path.startswith("-") else path


def _write_call(entry: Mapping[str, Any], values: Mapping[str, str], scratch: Path) -> Path:
    """Write the script that calls the function, and return its path.

    It needs no arguments of its own, so that Lightning can start further ranks by running `sys.argv` again.
    """
    folder = scratch / "function"
    folder.mkdir()
    name = entry["name"]
    if entry.get("source"):
        (folder / f"{_SOURCE_MODULE}.py").write_text(entry["source"], encoding="utf-8")
        name = f"{_SOURCE_MODULE}:{name}"
    path = folder / "call.json"
    params = substitute(entry.get("params") or {}, values)
    file = os.path.abspath(_script(entry["path"])) if entry.get("path") else None
    call = {"name": name, "file": file, "is_in_module": not (file or entry.get("source")), "params": params}
    path.write_text(json.dumps({**call, "secrets": entry["secrets"]}))
    script = folder / "trainstack_call.py"
    script.write_text(_CALLER.format(path=str(path)))
    return script
