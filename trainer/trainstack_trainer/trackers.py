"""Optional instrumentation of the loop: TensorBoard, Weights & Biases, and PyTorch's profiler."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, schedule

from trainstack_trainer.errors import TrainerError, require
from trainstack_trainer.options import Options
from trainstack_trainer.ranks import Ranks
from trainstack_trainer.run import Run

Tracker = Callable[[int, Mapping[str, float]], None]
_SKIPPED_STEPS, _TRACED_STEPS = 2, 3


def trackers(options: Options, run: Run, first_step: int) -> Iterator[AbstractContextManager[Tracker]]:
    """A context manager for each enabled tracker. Only rank 0 should enter them."""
    if options.tensorboard:
        yield _tensorboard(run, first_step)
    if options.wandb:
        yield _wandb(options, run)


@contextmanager
def _tensorboard(run: Run, first_step: int) -> Iterator[Tracker]:
    require("tensorboard", "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    # TensorBoard reads the files in the order of their names, which tell the time only to the second.
    if any((run.output / "tensorboard").glob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(1)
    # Purge the steps that an earlier try logged after its last checkpoint, since they will be logged again.
    with SummaryWriter(str(run.output / "tensorboard"), purge_step=first_step) as writer:
        yield track


@contextmanager
def _wandb(options: Options, run: Run) -> Iterator[Tracker]:
    wandb = require("wandb", "wandb")
    run.output.mkdir(parents=True, exist_ok=True)
    try:
        session = wandb.init(
            project=options.project,
            name=os.environ.get("WANDB_NAME") or os.environ.get("TRAINSTACK_RUN"),
            id=hashlib.sha256(os.fsencode(run.output / run.fingerprint)).hexdigest()[:16],
            resume="allow",
            dir=str(run.output),
            config=asdict(options),
        )
    except wandb.Error as error:
        raise TrainerError(
            f"Weights & Biases did not start: {' '.join(str(error).split())}; "
            "put WANDB_API_KEY in the run's secrets, or WANDB_MODE: offline in its env"
        ) from None
    with session:
        # W&B's built-in step may never go back, as ours does after a crash, so we plot against our own.
        session.define_metric("*", step_metric="step")
        yield lambda step, metrics: session.log({"step": step, **metrics})


@contextmanager
def profiled(folder: Path | None, steps_left: int, ranks: Ranks) -> Iterator[Callable[[], None]]:
    """Trace a few steps into ``folder``, for Perfetto or chrome://tracing.

    Call the yielded function after every step. The first steps, which compile and allocate, are not traced.
    """
    if folder is None or steps_left < 1:
        yield lambda: None
        return
    folder.mkdir(parents=True, exist_ok=True)
    skipped = min(_SKIPPED_STEPS, steps_left - 1)
    warmup = min(1, skipped)
    with profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if ranks.device.type == "cuda" else [])],
        schedule=schedule(wait=skipped - warmup, warmup=warmup, active=_TRACED_STEPS, repeat=1),
        on_trace_ready=lambda trace: trace.export_chrome_trace(str(folder / f"rank-{ranks.rank}.json")),
        record_shapes=True,
    ) as profiler:
        yield profiler.step
