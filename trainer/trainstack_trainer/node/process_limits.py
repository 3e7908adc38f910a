"""Carries the `ulimit` and `umask` of `setup` to the processes that follow it. The launcher keeps its own."""

from __future__ import annotations

import dataclasses
import os
import resource
import shlex
import sys
from collections.abc import Mapping

VARIABLE = "TRAINSTACK_SETUP_LIMITS"
# Shells differ in the options and units of `ulimit`, so a child of the shell reports what it has inherited.
_KINDS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
_DUMP = f"import os, resource; print(os.umask(0), *(n for kind in {_KINDS} for n in resource.getrlimit(kind)))"


def export_command() -> str:
    """The shell command that puts the shell's limits in `VARIABLE`, unless it has done so before."""
    dump = shlex.join([sys.executable, "-I", "-S", "-c", _DUMP])
    return f'[ -n "${{{VARIABLE}-}}" ] || {VARIABLE}=$({dump}) || :; export {VARIABLE}'


@dataclasses.dataclass(frozen=True)
class ProcessLimits:
    umask: int | None = None
    changed: Mapping[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    """The soft and hard limits that differ from the launcher's, by kind."""

    @classmethod
    def parse(cls, exported: str) -> ProcessLimits:
        """Raises ValueError if the shell could not report them."""
        umask, *numbers = map(int, exported.split())
        limits = zip(_KINDS, zip(numbers[::2], numbers[1::2]))
        return cls(umask, {kind: pair for kind, pair in limits if pair != resource.getrlimit(kind)})

    def apply(self) -> None:
        """Sets them on this process, which is a new child that has yet to start its program."""
        if self.umask is not None:
            os.umask(self.umask)
        for kind, pair in self.changed.items():
            resource.setrlimit(kind, pair)
