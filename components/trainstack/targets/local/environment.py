"""What a job inherits from the `pulumi up` that submitted it. It has secrets, so it is only ever kept in memory."""

import contextlib
import json
import os
import resource
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from trainstack.common.records import Document, Record

TOKEN = "TRAINSTACK_JOB"
"""The variable that marks a job's processes. It is empty in the dispatcher's."""
_SALT = os.urandom(32)
_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")
_TEXTS = ("key", "python", "inherited", "settings")


@dataclass(frozen=True)
class ProcessSettings(Record):
    """What `umask`, `ulimit`, `taskset` and `nice` set. A job must not get those of whoever started the dispatcher."""

    umask: int | None = None
    limits: Mapping[str, int] = field(default_factory=dict)
    cpus: tuple[int, ...] = ()
    niceness: int = 0

    @classmethod
    def of_this_process(cls) -> Self:
        umask = None
        with contextlib.suppress(OSError, IndexError):  # `os.umask` cannot read it without changing it for all threads.
            umask = int(Path("/proc/self/status").read_bytes().split(b"Umask:")[1].split()[0], 8)
        limits = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] for name in _LIMITS}
        cpus = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
        return cls(umask, limits, cpus, os.getpriority(os.PRIO_PROCESS, 0))

    def adopt(self) -> None:
        """Gives them to this process, as far as the system allows."""
        if self.umask is not None:
            os.umask(self.umask)
        for name, soft in self.limits.items():
            with contextlib.suppress(OSError, ValueError):
                limit = getattr(resource, f"RLIMIT_{name}")
                resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))
        with contextlib.suppress(OSError):
            if self.cpus:
                os.sched_setaffinity(0, self.cpus)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)


@dataclass(frozen=True, slots=True)
class Environment:
    key: str
    """Stands for it in the spool. Nothing can be learned from it, since its salt is never stored or sent."""
    python: str
    inherited: str = field(repr=False)
    """The variables, as JSON. As text they are small, and environments that differ only in secrets share them."""
    settings: str
    """`ProcessSettings`, as JSON."""
    secrets: Mapping[str, str] = field(repr=False)

    @classmethod
    def of_submitter(cls, secrets: Mapping[str, str]) -> "Environment":
        from hashlib import blake2b  # It loads OpenSSL, which the supervisors and the dispatcher do without.

        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PULUMI_", "GRPC_"))}
        variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), variables.get("PATH", os.defpath)])
        made = cls._of_this_process("", variables, secrets)
        return replace(made, key=blake2b(json.dumps(made.dump()).encode(), key=_SALT, digest_size=12).hexdigest())

    @classmethod
    def of_supervisor(cls, key: str, secret_names: list[str]) -> "Environment":
        """The environment with which this process was started."""
        variables = dict(os.environ)
        secrets = {name: variables.pop(name) for name in secret_names if name in variables}
        return cls._of_this_process(key, variables, secrets)

    @classmethod
    def _of_this_process(cls, key: str, variables: Mapping[str, str], secrets: Mapping[str, str]) -> "Environment":
        settings = json.dumps(ProcessSettings.of_this_process().dump())
        return cls(key, sys.executable, json.dumps({**variables, TOKEN: ""}), settings, dict(secrets))

    @classmethod
    def load(cls, sent: Document) -> "Environment":
        key, python, inherited, settings = (sys.intern(sent[name]) for name in _TEXTS)
        return cls(key, python, inherited, settings, sent["secrets"])

    def dump(self) -> Document:
        return {name: getattr(self, name) for name in (*_TEXTS, "secrets")}

    def variables(self) -> dict[str, str]:
        """Without the secrets."""
        return dict(json.loads(self.inherited))
