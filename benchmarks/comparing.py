"""Times alternatives in turn, so that a machine's changing load falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def medians(cases: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds for each case. A first round, which warms caches, is not counted."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            started = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def compare(seconds: Mapping[str, float], ours: str, baseline: str, target: float) -> bool:
    ratio = seconds[ours] / seconds[baseline]
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{ours}: {seconds[ours]:.2f} s; {baseline}: {seconds[baseline]:.2f} s; {ratio:.2f}x ({target}x: {verdict})")
    return ratio <= target
