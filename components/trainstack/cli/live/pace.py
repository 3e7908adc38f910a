"""How long a run will take, from how fast its steps have been seen to go."""

from collections import deque

from trainstack.cli.figures import rough_duration

_WINDOW_SECONDS = 300


class Pace:
    def __init__(self) -> None:
        self._changes: deque[tuple[float, float]] = deque()
        self._step: float | None = None

    def see(self, now: float, step: float) -> None:
        """Only changes are timed: the step that is seen first may be hours old, or from an earlier try."""
        if self._step is not None and step < self._step:
            self._changes.clear()
        if self._step is not None and step != self._step:
            self._changes.append((now, step))
        while len(self._changes) > 2 and now - self._changes[1][0] > _WINDOW_SECONDS:
            self._changes.popleft()
        self._step = step

    def seconds_to(self, total: float, now: float) -> float | None:
        if len(self._changes) < 2:
            return None
        (began, first), (changed, last) = self._changes[0], self._changes[-1]
        usual_gap = (changed - began) / (len(self._changes) - 1)
        # Silence beyond the usual gap between reports is a stall, and lowers the rate.
        elapsed = max(changed, now - usual_gap) - began
        return max(0, (total - last) * elapsed / (last - first) - min(now - changed, usual_gap))


def time_left(by_rate: float | None, by_limit: float | None) -> str:
    if by_limit is None:
        return "" if by_rate is None else rough_duration(by_rate)
    if by_rate is None:
        return f"<= {rough_duration(by_limit)}"
    return rough_duration(by_rate) if by_rate <= by_limit else f"{rough_duration(by_limit)} (limit)"
