"""The worker's side of a `function` entry. A small script calls `main` with the file that describes the call."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Coroutine, Mapping
from types import ModuleType
from typing import Any

from .redaction import Redactor


def main(path: str) -> None:
    with open(path, "rb") as file:
        call = json.load(file)
    # A function that came as source lies beside the call. Being importable, it also survives pickling.
    sys.path.append(os.path.dirname(path))
    is_first = os.environ["TRAINSTACK_NODE_RANK"] == "0" and os.environ.get("LOCAL_RANK", "0") == "0"
    redactor = Redactor(os.environ.get(name, "") for name in call["secrets"])
    module, _, name = call["name"].rpartition(":")
    if call["is_in_module"]:
        _put_working_folder_first(module.partition(".")[0])
    else:
        sys.path.append(os.getcwd())
    imported = _import_file(call["file"]) if call["file"] else importlib.import_module(module)
    result = _find(imported, name)(**call["params"])
    if isinstance(result, Coroutine):
        import asyncio

        result = asyncio.run(result)
    if is_first and isinstance(result, Mapping):
        try:
            _append_metrics(redactor.value(_plain(result)))
        except OSError as error:
            print(f"[trainstack] cannot add the function's result to the metrics: {error}", file=sys.stderr)


def _put_working_folder_first(package: str) -> None:
    """Does as `python -m` does, after loading what nearly every library needs, such as `tokenize` and `logging`."""
    was_loaded = package in sys.modules
    for name in ("inspect", "logging"):
        importlib.import_module(name)
    if not was_loaded and os.path.isfile(f"{package}.py"):
        sys.modules.pop(package, None)  # The function itself may be in a tokenize.py.
    sys.path.insert(0, os.getcwd())


def _import_file(path: str) -> ModuleType:
    """Imports a file under its own name, with its folder first on the path as a script's is."""
    sys.path.insert(0, os.path.dirname(path))
    name = os.path.basename(path).removesuffix(".py")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)  # So that its classes can be pickled.
    spec.loader.exec_module(module)
    return module


def _find(module: ModuleType, attributes: str) -> Any:
    found = module
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            raise SystemExit(f"the module {module.__name__} has no function {attributes!r}")
        found = getattr(found, attribute)
    return found


def _append_metrics(metrics: Mapping[Any, Any]) -> None:
    line = json.dumps(metrics).encode() + b"\n"
    with open(os.environ["TRAINSTACK_METRICS"], "ab+") as file:
        file.seek(max(0, file.tell() - 1))
        # A try that was killed may have left half a line.
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)


def _plain(value: Any) -> Any:
    """Converts any value to JSON, so that a training that has finished never fails over its return value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, (str, int, float)) else str(value)
