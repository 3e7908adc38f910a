"""Finds the smallest change that makes a run fit its GPUs, with the same model and the same tokens per step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from trainstack.planning.llama import LlamaRun
from trainstack.planning.memory import HIGH, estimate, peak_gib

_MOST_GROWTH = 64


class _Layout(NamedTuple):
    """A candidate's settings, ordered from the most disruptive to change to the least."""

    pp: int
    tp: int
    zero: int
    recompute: bool
    halvings: int


def smallest_change(run: LlamaRun, gib: float, widest_tp: int) -> LlamaRun | None:
    """The run with the fewest GPUs, then the fewest and mildest changes, whose high estimate is within `gib`."""
    layouts = _layouts(run, widest_tp)
    for growth in _doublings(1, _MOST_GROWTH):
        for layout in layouts:
            changed = _changed(run, layout, growth * run.parallel.ranks)
            if changed and HIGH * peak_gib(changed) <= gib:
                return changed
    return None


@lru_cache(maxsize=1024)
def advice(run: LlamaRun, gib: float, widest_tp: int) -> str:
    """A sentence that suggests the change, or says that none was found."""
    if not (changed := smallest_change(run, gib, widest_tp)):
        return (
            f"No layout of its batch on up to {_MOST_GROWTH} times as many GPUs is sure to fit. "
            "Choose larger GPUs, a smaller model or a shorter `sequence_length`."
        )
    before, after = _keys(run), _keys(changed)
    *others, last = [f"`{key}: {str(value).lower()}`" for key, value in after.items() if value != before[key]]
    keys = f"{', '.join(others)} and {last}" if others else last
    gpus = f"on {changed.parallel.ranks} GPUs " if changed.parallel.ranks != run.parallel.ranks else ""
    return f"It would fit {gpus}with {keys}, at {estimate(changed)}."


def _keys(run: LlamaRun) -> dict[str, int]:
    return {
        "micro_batch": run.micro_batch,
        "accumulation": run.accumulation,
        "recompute": run.recompute,
        **{f"parallel.{key}": getattr(run.parallel, key) for key in ("zero", "dp", "tp", "pp")},
        "overrides.optimizer.accumulate_grad_in_fp32": run.method.fp32_gradients,
    }


def _layouts(run: LlamaRun, widest_tp: int) -> list[_Layout]:
    shape, degrees, built_in = run.shape, run.parallel, run.method.built_in
    divided = (shape.heads, shape.kv_heads, shape.ffn, shape.vocab, run.sequence_length)
    wider = [tp for tp in _doublings(2 * degrees.tp, widest_tp) if not any(size % tp for size in (*divided, widest_tp))]
    choices = (
        [degrees.pp, *(() if built_in else _doublings(2 * degrees.pp, shape.layers))],
        [degrees.tp, *wider],
        [degrees.zero, *(stage for stage in ((1, 3) if built_in else (1,)) if stage > degrees.zero)],
        {run.recompute, True},
        range(run.micro_batch.bit_length()),
    )
    present = _Layout(degrees.pp, degrees.tp, degrees.zero, run.recompute, 0)

    def disruption(layout: _Layout) -> tuple[int, _Layout]:
        return sum(new != old for new, old in zip(layout, present, strict=True)), layout

    return sorted(map(_Layout._make, product(*choices)), key=disruption)


def _changed(run: LlamaRun, layout: _Layout, ranks: int) -> LlamaRun | None:
    """The run with this layout on this many ranks, or None if its ranks or its batch do not divide that way."""
    dp, spare = divmod(ranks, layout.tp * layout.pp * run.parallel.cp * run.parallel.ep)
    if spare:
        return None
    micro_batch = run.micro_batch >> layout.halvings
    accumulation, spare = divmod(run.batch, dp * micro_batch)
    method, adds_zero = run.method, layout.zero != run.parallel.zero
    if spare or (method.alternating and accumulation < layout.pp - 1) or (adds_zero and dp == 1):
        return None
    if layout.zero and dp > 1 and not method.built_in and (adds_zero or run.dp == 1):
        # nanotron appears to fail when ZeRO is combined with gradients accumulated in fp32.
        method = replace(method, fp32_gradients=False)
    return replace(
        run,
        micro_batch=micro_batch,
        accumulation=accumulation,
        recompute=layout.recompute,
        parallel=run.parallel.model_copy(update={"dp": dp, "tp": layout.tp, "pp": layout.pp, "zero": layout.zero}),
        method=method,
    )


def _doublings(first: int, most: int) -> Iterator[int]:
    while first <= most:
        yield first
        first *= 2
