"""What Pulumi's engine is about to do, as far as a provider can find out.

We stop some jobs that the engine has not asked us to delete: those of runs that are about to be deleted or replaced,
and those that a killed `up` never recorded. That must never hit a job that the engine would keep. The provider protocol
tells nothing of a resource's options or of `--target`, so they are read from the state and from the engine's command
line.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import psutil

from trainstack.common.records import Document
from trainstack.targets.kubernetes.names import RUN

_SELECTS_RESOURCES = re.compile(r"--target|--exclude(=|$|-dependents)|-[dfjry]*t")
_DELETING_COMMANDS = {"up", "update", "watch", "destroy", "down", "dn"}
_EXPORT_SECONDS = 300


@dataclass(frozen=True)
class KeptRuns:
    """The runs whose jobs the engine would not delete, by their names on the scheduler."""

    protected: frozenset[str] = frozenset()
    retained: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        return name in self.protected or name in self.retained


class Engine(ABC):
    @abstractmethod
    def is_partial(self) -> bool:
        """Whether it was told to leave some resources as they are, with `--target` or `--exclude`."""

    @abstractmethod
    def kept_runs(self) -> KeptRuns | None:
        """Going by the options in the state. None if the state cannot be read."""

    def may_stop(self, name: str) -> bool:
        """Whether the engine is sure to delete or replace the job of a run that the program has removed or changed."""
        kept = None if self.is_partial() else self.kept_runs()
        return kept is not None and name not in kept


class PulumiProcess(Engine):
    """The `pulumi` command that started this plugin."""

    def __init__(self) -> None:
        self._reading = threading.Lock()

    @cached_property
    def _process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            return next((parent for parent in psutil.Process().parents() if parent.name() == "pulumi"), None)
        return None

    @cached_property
    def arguments(self) -> Sequence[str]:
        with contextlib.suppress(psutil.Error):
            return self._process.cmdline()[1:] if self._process else ()
        return ()

    def may_delete(self) -> bool:
        return not _DELETING_COMMANDS.isdisjoint(self.arguments)

    def is_partial(self) -> bool:
        by_variable = any(os.environ.get(f"PULUMI_OPTION_{name}") for name in ("TARGET", "TARGET_REPLACE", "EXCLUDE"))
        return by_variable or any(map(_SELECTS_RESOURCES.match, self.arguments))

    def kept_runs(self) -> KeptRuns | None:
        """The state is read once, at the first call."""
        with self._reading:
            return self._kept_runs

    @cached_property
    def _kept_runs(self) -> KeptRuns | None:
        if self._process is None:
            return None
        try:
            exported = subprocess.run(
                [self._process.exe(), "stack", "export", "--non-interactive", *_stack_option(self.arguments)],
                cwd=self._process.cwd(),
                env=self._process.environ() | {"PULUMI_SKIP_UPDATE_CHECK": "true"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_EXPORT_SECONDS,
                check=True,
            )
            return kept_runs_in((json.loads(exported.stdout)["deployment"] or {}).get("resources") or [])
        except (OSError, ValueError, KeyError, subprocess.SubprocessError, psutil.Error):
            return None


def _stack_option(arguments: Sequence[str]) -> list[str]:
    """The engine's own `--stack`. Without it, both it and we use the selected stack."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-s", "--stack")
    for switch in "dfjry":  # They may be joined to `-s`, as in `-ys dev`.
        parser.add_argument(f"-{switch}", action="store_true")
    try:
        stack = parser.parse_known_args(arguments)[0].stack
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    return [f"--stack={stack}"] if stack else []


def kept_runs_in(resources: Sequence[Document]) -> KeptRuns:
    """Reads the resources of an exported state, whose options are the final ones, after every transform."""
    by_urn = {resource["urn"]: resource for resource in resources}
    jobs = [(name, resource) for resource in resources if (name := _run_of(resource))]
    return KeptRuns(
        frozenset(name for name, job in jobs if any(each.get("protect") for each in _lineage(job, by_urn))),
        frozenset(name for name, job in jobs if job.get("retainOnDelete") or job.get("deletedWith")),
    )


def _run_of(resource: Document) -> str | None:
    """The name of the run whose job the resource is, if it is one."""
    package, kind = resource["type"].partition(":")[0], resource["type"].rpartition(":")[2]
    inputs = resource.get("inputs", {})
    if package == "trainstack" and kind in ("Job", "Run"):
        return str(inputs["name"])
    if package == "kubernetes" and kind.endswith("Job"):
        name: str | None = inputs.get("metadata", {}).get("labels", {}).get(RUN)
        return name
    return None


def _lineage(resource: Document | None, by_urn: Mapping[str, Document]) -> Iterator[Document]:
    while resource:
        yield resource
        resource = by_urn.get(resource.get("parent", ""))
