"""Keeps small summaries of a run's files of metrics, for clients to read instead of those files.

Only the launcher is sure to have the values of the secrets, so it is here that they are taken out of the metrics.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from . import metric_lines, records, stored_metrics
from .manifest import Manifest
from .records import Record
from .redaction import Redactor
from .starting_over import Steps
from .step_tracks import Trust
from .stored_metrics import Summary

_EVERY_SECONDS = 2
_BLOCK_BYTES = 512 * 1024
_TICK_BYTES = 16 * 1024 * 1024
_CATCH_UP_BYTES = 256 * 1024 * 1024
_MOST_TRIES = 200


class Summaries:
    """Each node sums up what it has collected, and node 0 also the run's own metrics file. No failure gets out."""

    def __init__(self, manifest: Manifest, record: Record) -> None:
        self._manifest, self._node = manifest, record.node
        self._record_path = records.record_path(manifest.output, manifest.fingerprint, record.node)
        self._secrets = [value for name in manifest.secrets if (value := os.environ.get(name, "").strip())]
        self._followers = [self._follower(record.node, 0)]
        if record.node == 0:
            self._followers.append(self._follower(None, record.metrics_offset))
        self._next = 0.0
        self.begin_try()

    def report_steps(self, on_step: Callable[[str, float, Trust], None]) -> None:
        """From now on, passes on each step that is read from the run's own metrics file."""
        if self._node == 0:
            self._followers[1].on_step = on_step

    def begin_try(self) -> None:
        """Counts the lines that are there as those of earlier tries."""
        for follower in self._followers:
            follower.begin_try()

    @property
    def has_collected(self) -> bool:
        return bool(self._followers[0].summary.metrics)

    def tick(self) -> None:
        if time.monotonic() >= self._next:
            # While a script has cleared the folder, a file of ours could make its `rmtree` or `mkdir` fail.
            has_folder = os.path.exists(self._record_path)
            for follower in self._followers:
                follower.read(_TICK_BYTES, to_the_end=False)
                if has_folder:
                    follower.write()
            self._next = time.monotonic() + _EVERY_SECONDS

    def restore(self) -> None:
        """Writes the summaries to a folder that was cleared. That must be done before the record is written."""
        for follower in self._followers:
            follower.write()

    def finish(self) -> None:
        """Reads what is left. A node that outlives node 0 also takes over the run's own file, which any may write."""
        if self._node:
            with contextlib.suppress(OSError):
                first = records.read_record(self._manifest.output, self._manifest.fingerprint, 0)
                if first and first.state != "running":
                    self._followers.append(self._follower(None, first.metrics_offset))
        for follower in self._followers:
            follower.read(_CATCH_UP_BYTES, to_the_end=True)
            follower.write()

    def _follower(self, node: int | None, start: int) -> _Follower:
        output, fingerprint = self._manifest.output, self._manifest.fingerprint
        source = records.metrics_path(output) if node is None else records.collected_path(output, fingerprint, node)
        return _Follower(source, records.summary_path(output, fingerprint, node), start, self._secrets, node is None)


class _Follower:
    """Reads each part of one file once, going on from where an earlier try stopped."""

    def __init__(self, source: Path, path: Path, start: int, secrets: Sequence[str], is_own: bool) -> None:
        self._source, self._path = source, path
        self._redactor = Redactor([*secrets, *_as_in_urls(secrets)])
        self._written = stored_metrics.read_summary(path)
        self.summary = dataclasses.replace(self._written or Summary())
        self._steps = Steps(**{key: value for key, value in self.summary.steps.items() if hasattr(Steps, key)})
        if self.summary.start != start:
            self.summary = Summary(start=start, position=start)
        # What is collected has been redacted already.
        self.summary.has_secrets = is_own and bool(secrets)
        self.summary.has_secret_numbers = is_own and any(metric_lines.number(each) is not None for each in secrets)
        self._is_own = is_own
        self._in_long_line = False
        self.on_step: Callable[[str, float, Trust], None] | None = None

    def begin_try(self) -> None:
        on_step, self.on_step = self.on_step, None
        self.read(_CATCH_UP_BYTES, to_the_end=True)
        self.on_step = on_step
        self._steps.begin_try()
        self.summary.tries = [*self.summary.tries, self.summary.position][-_MOST_TRIES:]
        self.write()

    def read(self, most_bytes: int, to_the_end: bool) -> None:
        """With `to_the_end`, nobody is writing: a last line needs no newline, and too long a backlog is skipped."""
        summary = self.summary
        with contextlib.suppress(OSError), stored_metrics.open_metrics(self._source) as file:
            size = file.seek(0, os.SEEK_END)
            if not summary.matches(file):
                summary.position, summary.tries, self._in_long_line = 0, [0], False
            if to_the_end:
                summary.position = max(summary.position, size - most_bytes)
            end = min(size, summary.position + most_bytes)
            while summary.position < end and self._read_block(file, to_the_end):
                pass
            summary.checksum = stored_metrics.checksum_before(file, summary.position)

    def _read_block(self, file: IO[bytes], to_the_end: bool) -> bool:
        """Returns whether it got any further."""
        file.seek(self.summary.position)
        block = file.read(_BLOCK_BYTES)
        if len(block) == _BLOCK_BYTES and b"\n" not in block and not self._in_long_line:
            block += file.readline(metric_lines.LONGEST_LINE_BYTES - _BLOCK_BYTES)
        whole = block.rfind(b"\n") + 1
        if self._in_long_line or (not whole and len(block) >= metric_lines.LONGEST_LINE_BYTES):
            self._in_long_line = not whole
            self.summary.position += block.find(b"\n") + 1 or len(block)
            return bool(block)
        if whole or not to_the_end:
            block = block[:whole]
        self._take(metric_lines.sample(block))
        self.summary.position += len(block)
        return bool(block)

    def _take(self, lines: Sequence[dict[str, Any]]) -> None:
        latest: dict[str, Any] = {}
        for line in lines:
            # The steps are stored too.
            storable = self._redacted(metric_lines.bounded(line)) if self.summary.has_secret_numbers else line
            self._steps.see(storable)
            if self.on_step and (step := metric_lines.number(storable.get("step"))) is not None:
                has_loss = metric_lines.first_name(line, metric_lines.TRAINING_LOSSES)
                self.on_step(self._source.name, step, Trust.OWN_LOSS if has_loss else Trust.OWN_FILE)
            latest.update(line)
        if not self._is_own:
            latest = stored_metrics.without_markers(latest)
        safe = {self._redactor.text(name): self._redacted(item) for name, item in metric_lines.bounded(latest).items()}
        self.summary.metrics = metric_lines.bounded({**self.summary.metrics, **safe})

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._redactor.text(name): self._redacted(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._redacted(item) for item in value]
        if isinstance(value, (int, float)) and self.summary.has_secret_numbers:
            return "[secret]" if self._redactor.is_secret_number(str(value).removesuffix(".0")) else value
        return self._redactor.text(value) if isinstance(value, str) else value

    def write(self) -> None:
        """The summary of the run's own file is there before any line is, so that no client reads such a line itself."""
        self.summary.steps = dataclasses.asdict(self._steps)
        self.summary.started_over_after = self._steps.started_over_after()
        with contextlib.suppress(OSError):
            if (self._is_own or self.summary.metrics) and (self.summary != self._written or not self._path.exists()):
                stored_metrics.write_summary(self._path, self.summary)
                self._written = dataclasses.replace(self.summary)


def _as_in_urls(secrets: Sequence[str]) -> list[str]:
    """A checkpoint's URL may hold a password in its escaped form."""
    if not secrets:
        return []
    from urllib.parse import quote, quote_plus

    return [form for each in map(os.fsencode, secrets) for form in (quote(each), quote(each, ""), quote_plus(each))]
