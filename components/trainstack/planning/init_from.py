"""What preview knows of the model that `init_from` names. It reads only this machine's files, and never the Hub."""

import os
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from trainstack.common.errors import Problem
from trainstack.planning.llama import Shape
from trainstack.planning.plan import RunPlan
from trainstack.planning.target import Target
from trainstack.spec import template
from trainstack.spec.trainer import Llama
from trainstack_trainer import pretrained
from trainstack_trainer.errors import TrainerError

_PLACE = ("trainer", "init_from")


class InitialModels:
    """Looks for each model and reads it once, however many points of a sweep name it."""

    def __init__(self, root: Path) -> None:
        self._is_in_project = cache(lambda name: os.path.isdir(root / name))
        self._shapes = cache(_read_shape)
        self._faults: dict[object, str | None] = {}
        self._in_hub_cache = cache(in_hub_cache)

    def problems(self, plan: RunPlan, target: Target, may_read: bool) -> Iterator[Problem]:
        """The node checks the model again. A refusal here holds only for a start, since the model may change later."""
        trainer = plan.spec.trainer
        if not isinstance(trainer, Llama) or not (source := trainer.init_from) or plan.spec.frozen:
            return
        if "lr" not in trainer.model_fields_set:
            cause = f"the default, {trainer.lr:g}, is for training from scratch"
            message = f"{cause}, and would undo what `init_from` has learnt. Set it, to between 1e-5 and 3e-4"
            yield Problem(("trainer", "lr"), f"{message} for most models.", warning=True)
        if not _is_path(source) and self._is_in_project(source):
            message = f"this is read as a name on the Hugging Face Hub. For the folder, write ./{source}."
            yield Problem(_PLACE, message, source, warning=True)
        if not may_read or not (folder := self._folder(plan, source)):
            return
        is_certain = target.inspects_this_machine and not (plan.spec.setup or plan.after)
        if not os.path.exists(folder):
            if is_certain:
                outcome = "Unless the run has a checkpoint, it fails if that is so when it starts."
                yield Problem(_PLACE, f"{folder} is not there. {outcome}", source, warning=True)
            return
        stated, tp = trainer.model.stated(), trainer.parallel.tp
        if (key := (folder, _is_path(source), tp, *stated.items())) not in self._faults:
            self._faults[key] = _fault(folder, _is_path(source), stated, tp)
        if (fault := self._faults[key]) and is_certain:
            yield Problem.on_start(_PLACE, f"{fault}.", source)
        elif fault:
            yield Problem(_PLACE, f"judging by this machine's files, {fault}.", source, warning=True)

    def shape(self, plan: RunPlan) -> Shape | None:
        """That of the model which the run starts from, if it has one and this machine has that."""
        source = plan.spec.trainer.init_from if isinstance(plan.spec.trainer, Llama) else None
        return self._shapes(self._folder(plan, source)) if source else None

    def _folder(self, plan: RunPlan, source: str) -> Path | None:
        if "${{" in source:
            return None
        if not _is_path(source):
            return self._in_hub_cache(source)
        path = Path(os.path.expanduser(plan.paths.get(source, source)))
        if path.is_absolute():
            return path
        return Path(plan.workdir, path) if plan.workdir else None


def init_from_sweep(plan: RunPlan) -> Iterator[Problem]:
    """Refuses an `init_from` that names the results of a whole sweep."""
    for name in template.names(getattr(plan.spec.trainer, "init_from", None)):
        found = template.RUN_RESULT.fullmatch(name)
        if found and (runs := plan.after.get(found[1])) and runs[0].key != found[1]:
            fix = f"Name one of its points, such as `runs.{runs[0].key}.{found[2]}`, here and in `after`"
            yield Problem(_PLACE, f"`{found[1]}` is a sweep, and a run starts from one model. {fix}.")


def initial_shape(source: str, root: Path) -> Shape | None:
    """The model's shape, or None if this machine does not have it. A relative path is in `root`."""
    return _read_shape(root / os.path.expanduser(source) if _is_path(source) else in_hub_cache(source))


def _read_shape(folder: Path | None) -> Shape | None:
    try:
        shape = pretrained.read_shape(folder) if folder else None
    except (TrainerError, OSError):
        return None
    return Shape(*(getattr(shape, field.name) for field in fields(Shape))) if shape else None


def _fault(folder: Path, needs_weights: bool, stated: dict[str, Any], tp: int) -> str | None:
    try:
        pretrained.check_fit(pretrained.read_shape(folder), stated, tp)
        if needs_weights and not pretrained.is_checkpoint(folder):
            pretrained.weight_files(folder)
    except (TrainerError, OSError) as error:
        return str(error)
    return None


def _is_path(source: str) -> bool:
    return source.startswith((".", "/", "~"))


def in_hub_cache(name: str, needed: str = pretrained.CONFIG) -> Path | None:
    """The model's folder in the Hub's cache, if it has the file `needed`. Importing `huggingface_hub` is too slow."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = os.path.expanduser(os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub"))
    model = Path(hub, f"models--{name.replace('/', '--')}")
    try:
        folder = model / "snapshots" / (model / "refs" / "main").read_text().strip()
        return folder if (folder / needed).is_file() else None
    except (OSError, ValueError):
        return None
