"""Finds the nanotron that the workers will import, and tells from its source which known bugs it has."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from .children import Children

_MARKER = b"trainstack-nanotron "
# This finds the package as the training script would, without importing it.
_FIND_PACKAGE = r"""
import importlib.util, sys
sys.path[0] = sys.argv[1]
print("\ntrainstack-nanotron", getattr(importlib.util.find_spec("nanotron"), "origin", None) or "")
"""


class Source:
    def __init__(self, script: str, python: str, env: Mapping[str, str], children: Children) -> None:
        self._command = [python, "-c", _FIND_PACKAGE, os.path.dirname(script)]
        self._env, self._children = env, children

    def can_start_llama(self) -> bool:
        """With the bug, the Llama passes the config's `model` section to an initializer that expects all of it."""
        llama, initializer = self._code("models/llama.py"), self._code("scaling/parametrization.py")
        has_bug = "parametrizator_cls(config=config.model)" in llama and "= config.model.init_method" in initializer
        return bool(llama) and not has_bug

    def misreads_peak_rate(self) -> bool:
        """With the bug, the schedule is built right after the optimizer is loaded, with its saved rate as the peak."""
        in_order = re.search(r"load_optimizer\([^()]*\)\s*self\.lr_scheduler = ", self._code("trainer.py"))
        return bool(in_order) and '(lr=param_group["lr"])' in self._code("helpers.py")

    def _code(self, name: str) -> str:
        """A file of the package without its comments, or "" if there is no such file."""
        if self._package is None or not (self._package / name).is_file():
            return ""
        return re.sub(r"#.*", "", (self._package / name).read_text(errors="replace"))

    @functools.cached_property
    def _package(self) -> Path | None:
        stdout = bytearray()
        self._children.run("the search for nanotron", self._command, self._env, stdout)
        origin = os.fsdecode(bytes(stdout.partition(_MARKER)[2].partition(b"\n")[0]))
        return Path(origin).parent if origin else None
