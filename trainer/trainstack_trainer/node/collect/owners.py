"""Decides which source gives each metric, so that a curve is not doubled when several have it."""

from __future__ import annotations

import math
import os
import time
import zlib

from .. import records
from ..manifest import Manifest
from .points import CURVES, POSITION, Point

PATTERNS = "patterns of worker "
"""How the name of a source starts if its points come from the run's own patterns."""

_SILENCE_SECONDS = 60


class Owners:
    """On a node, a metric belongs to the first source that gives it, or to the run's own pattern.

    Another source takes over once the owner has fallen silent, and only with later steps.
    """

    def __init__(self, manifest: Manifest, node: int) -> None:
        self._manifest, self._node = manifest, node
        self._latest: dict[str, tuple[str, float, float]] = {}
        """For each metric: its owner, and the step and the time at which that last gave it."""
        self._claims: dict[str, bool] = {}
        self._silence_seconds = _SILENCE_SECONDS

    def give_up(self, steps: Point) -> None:
        """Note that these metrics have been collected up to these steps, by sources that have ended."""
        self._latest = {name: ("", step, -math.inf) for name, step in steps.items()}

    def end(self) -> None:
        """Note that the workers have ended, so that a source which got further may complete a curve."""
        self._silence_seconds = 0

    def keep(self, source: str, point: Point, is_printed: bool) -> Point:
        """The part of a point that this source may give. It is empty if that has no metric."""
        names = [name for name in point if name not in POSITION] or list(point)
        if is_printed and names and not self._claim(next((name for name in CURVES if name in point), names[0])):
            return {}
        step, now = point.get("step", math.inf), time.monotonic()
        owned = [
            name for name in names if (name not in CURVES or self._claim(name)) and self._take(source, name, step, now)
        ]
        return {name: value for name, value in point.items() if name in POSITION or name in owned} if owned else {}

    def _take(self, source: str, name: str, step: float, now: float) -> bool:
        owner, last_step, given_at = self._latest.get(name) or (source, step, now)
        if owner != source and source.startswith(PATTERNS) == owner.startswith(PATTERNS):
            allowed = last_step < step < math.inf and now - given_at >= self._silence_seconds
        else:
            allowed = owner == source or source.startswith(PATTERNS)
        if allowed:
            self._latest[name] = source, step, now
        return allowed

    def _claim(self, name: str) -> bool:
        """Whether this node gives a metric. The first to create its file in the shared folder does, in every try."""
        if name not in self._claims:
            self._claims[name] = self._manifest.nodes == 1 or self._create_claim(name)
        return self._claims[name]

    def _create_claim(self, name: str) -> bool:
        # With other patterns, another node may be the one that has the metric.
        key = zlib.crc32(ascii([name, *self._manifest.metric_patterns]).encode())
        path = records.collected_path(self._manifest.output, self._manifest.fingerprint, 0).with_name(
            f"claim-{key:08x}"
        )
        try:
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                return path.read_bytes() == b"%d" % self._node
            with open(descriptor, "wb") as file:
                file.write(b"%d" % self._node)
        except OSError:
            pass  # A doubled curve is better than none.
        return True
