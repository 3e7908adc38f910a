"""Checks this machine."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from trainstack.common.checks import Check, libraries
from trainstack.common.errors import TrainstackError, count
from trainstack.planning.stack import StackPlan
from trainstack.targets.local.extras import needed_extras
from trainstack.targets.local.spool import LocalConnection
from trainstack.targets.local.target import LocalTarget
from trainstack_trainer.node.devices import real_gpus, why_fewer


def checks(target: LocalTarget, stack: StackPlan) -> Iterator[Check]:
    needed: dict[str, dict[str, None]] = {}
    for run in stack.runs.values():
        for extra, packages in needed_extras(run.spec).items():
            needed.setdefault(extra, {}).update(dict.fromkeys(packages))
    if needed:
        yield Check("libraries", lambda: _versions(needed))
    yield Check("scheduler", lambda: _scheduler(target))


def _versions(needed: Mapping[str, Iterable[str]]) -> str:
    return ", ".join(libraries("Training on this machine", extra, *packages) for extra, packages in needed.items())


def _scheduler(target: LocalTarget) -> str:
    spool = Path(LocalConnection.load(target.connection().values).spool)
    nearest = next(path for path in (spool, *spool.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise TrainstackError(f"Nothing can be written in {nearest}. Set TRAINSTACK_HOME to a folder of your own.")
    gpus = count(target.emulate_gpus, "emulated GPU") if target.emulate_gpus else count(len(real_gpus()), "GPU")
    if not target.emulate_gpus and (why := why_fewer()):
        gpus += f" ({why})"
    return f"this machine, with {gpus}, and its jobs in {spool}"
