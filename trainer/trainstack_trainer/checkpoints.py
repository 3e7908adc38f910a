"""Checkpoints: ``checkpoints/<fingerprint>/step-<step>/``, in PyTorch's distributed format with a manifest of ours.

Tensors are stored under the model's own parameter names, whatever wraps or shards it, so that a checkpoint does not
depend on the ranks that wrote it. A folder has a ``step-`` name only while it is complete.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

from trainstack_trainer.errors import TrainerError
from trainstack_trainer.options import Options
from trainstack_trainer.ranks import Ranks
from trainstack_trainer.run import Run

FORMAT = 1
MANIFEST = "manifest.json"
_COMPLETE = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    loss: float
    scores: dict[str, float]


class Checkpoints:
    """The checkpoints of one fingerprint. All ranks call ``save`` and ``restore`` together."""

    def __init__(self, run: Run, options: Options, ranks: Ranks) -> None:
        self._folder = run.output / "checkpoints" / quote(run.fingerprint, safe="").replace(".", "%2E")
        self._scratch = self._folder / "incomplete"
        self._fingerprint = run.fingerprint
        self._options = options
        self._ranks = ranks

    def save(
        self, model: nn.Module, optimizer: Optimizer, step: int, loss: float, scores: dict[str, float]
    ) -> Checkpoint:
        checkpoint = Checkpoint(self._folder / f"step-{step:08d}", step, loss, scores)
        if self._ranks.is_first:
            self._clear_scratch()
            self._scratch.mkdir(parents=True)
        self._ranks.barrier()
        with _explained(f"cannot write the checkpoint {checkpoint.path}", "check the free space on every node"):
            state_dict_saver.save(_state(model, optimizer), checkpoint_id=self._scratch)
        if self._ranks.is_first:
            self._write_manifest(checkpoint)
            self._scratch.rename(checkpoint.path)
            self._prune()
        return checkpoint

    def restore(self, model: nn.Module, optimizer: Optimizer) -> Checkpoint | None:
        """Load the latest whole checkpoint, if there is one, into the model and the optimizer."""
        # One rank chooses, because nodes can see different listings of a network folder.
        found = self._ranks.broadcast(self._complete() if self._ranks.is_first else [])
        if not found:
            return None
        checkpoint = _read_manifest(found[-1])
        state = _state(model, optimizer)
        remedy = "all nodes must share the folder; if it is damaged, move it away to resume from the one before"
        with _explained(f"cannot load the checkpoint {checkpoint.path}", remedy):
            state_dict_loader.load(state, checkpoint_id=checkpoint.path)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return checkpoint

    def _complete(self) -> list[Path]:
        """The folders of the complete checkpoints, oldest first."""
        steps = {
            path: int(match[1]) for path in self._folder.glob("step-*") if (match := _COMPLETE.fullmatch(path.name))
        }
        return sorted(steps, key=steps.__getitem__)

    def _write_manifest(self, checkpoint: Checkpoint) -> None:
        manifest = {
            "format": FORMAT,
            "fingerprint": self._fingerprint,
            "step": checkpoint.step,
            "loss": checkpoint.loss,
            "scores": checkpoint.scores,
            "ranks": self._ranks.count,
            "options": asdict(self._options),
        }
        with (self._scratch / MANIFEST).open("w") as file:
            json.dump(manifest, file, indent=2)
            file.flush()
            os.fsync(file.fileno())

    def _prune(self) -> None:
        for path in self._complete()[: -self._options.keep_checkpoints]:
            # Rename before deleting, so that a kill here leaves no partial checkpoint under a `step-` name.
            path.rename(self._scratch)
            self._clear_scratch()

    def _clear_scratch(self) -> None:
        if self._scratch.exists():
            shutil.rmtree(self._scratch)


@contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    """Turns a ``CheckpointException`` into a one-line ``TrainerError``.

    PyTorch raises it on every rank with every rank's traceback, and it is not a subclass of ``Exception``.
    """
    try:
        yield
    except CheckpointException as error:
        rank = min(error.failures)
        cause, _ = error.failures[rank]
        summary = " ".join(f"{type(cause).__name__}: {cause}".split())
        raise TrainerError(f"{problem} on rank {rank} ({summary}); {remedy}") from None


def _state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def _read_manifest(path: Path) -> Checkpoint:
    try:
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] != FORMAT:
            raise TrainerError(
                f"the checkpoint {path} has format {manifest['format']}, and this trainstack reads format {FORMAT}; "
                "use the version that wrote it, or raise the run's attempt to start again"
            )
        return Checkpoint(path, manifest["step"], manifest["loss"], manifest.get("scores", {}))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TrainerError(
            f"the checkpoint {path} has no readable {MANIFEST} ({error}); move it away to resume from the one before"
        ) from None
