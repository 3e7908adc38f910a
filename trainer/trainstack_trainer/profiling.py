"""A trace of a few steps, for Perfetto or chrome://tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, schedule

from trainstack_trainer.ranks import Ranks

_SKIPPED_STEPS, _TRACED_STEPS = 2, 3


@contextmanager
def profiled(folder: Path | None, steps_left: int, ranks: Ranks) -> Iterator[Callable[[], None]]:
    """Call what this yields after every step. The first steps, which compile and allocate, are left out."""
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
