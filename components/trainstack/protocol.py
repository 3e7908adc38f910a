"""Pulumi's gRPC messages without the rest of its SDK, which takes longer to import than a plugin runs."""

import importlib
import importlib.util
import os
import sys
import types
from typing import Any

# gRPC's fork handlers print warnings and can hang, and we only ever fork in order to exec.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def load(*names: str) -> list[Any]:
    """Modules of `pulumi.runtime.proto`, with empty packages standing in for their parents while they load."""
    if "pulumi" in sys.modules:
        return [importlib.import_module(f"pulumi.runtime.proto.{name}") for name in names]
    spec = importlib.util.find_spec("pulumi")
    assert spec is not None and spec.submodule_search_locations
    for package in ("pulumi", "pulumi.runtime", "pulumi.runtime.proto"):
        sys.modules[package] = stand_in = types.ModuleType(package)
        stand_in.__path__ = [os.path.join(spec.submodule_search_locations[0], *package.split(".")[1:])]
    try:
        return load(*names)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "pulumi"]:
            del sys.modules[name]
