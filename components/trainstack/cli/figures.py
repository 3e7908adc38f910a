"""A run's numbers in words, as the live table and the report show them."""

from collections.abc import Mapping
from typing import Any

from trainstack.cli.state import Run
from trainstack.common.units import format_duration
from trainstack.runs.progress import number


def total_steps(run: Run, metrics: Mapping[str, Any]) -> float | None:
    """As the run reports them, or else as its entry declares them."""
    spec = run.inputs.get("spec", {})
    declared = (spec.get("trainer") or spec.get("nanotron") or {}).get("steps")
    return next((steps for steps in map(number, (metrics.get("steps"), declared)) if steps and steps > 0), None)


def steps_text(run: Run, metrics: Mapping[str, Any]) -> str:
    step, total = number(metrics.get("step")), total_steps(run, metrics)
    return "" if step is None else f"{step:.0f}" + (f"/{total:.0f}" if total else "")


def metric_text(metrics: Mapping[str, Any], key: str) -> str:
    """Text that a run reported is not shown: it could hold a secret."""
    value = number(metrics.get(key))
    return f"{value:.4g}" if value is not None else "NaN" if key in metrics else ""


def rough_duration(seconds: float) -> str:
    """In two units at most."""
    unit = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1
    return format_duration(round(max(0, seconds) / unit) * unit)
