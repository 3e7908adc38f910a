"""Names the cause of a failed try, where it is one of the usual ones. `records.HINTS` has the advice for each."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
import tempfile
from pathlib import Path

from . import metric_lines, records, stored_metrics, tracebacks
from .errors import Failure
from .manifest import Manifest
from .records import Record

NAMES = {
    records.GPU_MEMORY: "out of GPU memory",
    records.HOST_MEMORY: "out of host memory",
    records.SHARED_MEMORY: "out of shared memory",
    records.DISK_FULL: "the disk or its quota is full",
    records.LOSS_NOT_FINITE: "the loss is not a number",
    records.PEER: "lost contact with another rank",
}
# The first that matches counts, since a full /dev/shm also says that there is no space left.
_SIGNS = {
    records.GPU_MEMORY: r"(CUDA|HIP|XPU|MPS backend|[Cc]uda failure)\b.{0,20}out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory",
    records.SHARED_MEMORY: r"(insufficient|out of|unable to allocate) shared memory|</torch_\w+>.*No space left",
    records.HOST_MEMORY: r"(?<!OutOf)MemoryError\b|DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|Cannot allocate memory|std::bad_alloc",
    records.DISK_FULL: r"No space left on device|Dis[kc] quota exceeded|database or disk is full",
    records.LOSS_NOT_FINITE: r"(?i)\b\w*loss\b( value)? ?(is|was|became|becomes|=|:) ?"
    r"(-?inf|nan|not finite|non-finite)\b"
    r"|\b(nan|non-finite)\b.{0,40}\bloss\b|returned nan values",
}
# torch.save does not say why it could not write.
_FAILED_WRITE = r"iostream error|PytorchStreamWriter failed|unexpected pos \d+ vs \d+"
_CHILD_KILLED = r"killed by signal: Killed|SIGKILL|exitcode *: -9|exited unexpectedly|terminated abruptly"
_WAITED_FOR_A_NODE = r"node \d+ failed first: |.*; read the log of that node"
_PROBE_BYTES = 1024 * 1024


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for lack of memory in our cgroup, or else on the whole machine."""
    counters: list[Path] = []
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            # A container may have its own cgroup mounted as the top, and a parent may be the first to count memory.
            groups = [Path(name.lstrip("/")), *Path(name.lstrip("/")).parents]
            if "memory" in controllers.split(","):
                counters[:0] = [root / "sys/fs/cgroup/memory" / each / "memory.oom_control" for each in groups]
            elif not controllers:
                counters += [root / "sys/fs/cgroup" / each / "memory.events" for each in groups]
    for path in [*counters, root / "proc/vmstat"]:
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                return int(found[1])
    return 0


# A launcher lives for one try, but its cgroup may be older.
_EARLIER_OOM_KILLS = oom_kills()


def with_cause(record: Record, failure: Failure, manifest: Manifest) -> Record:
    """The failed record, with its `cause` and that one's name. The workers are gone, and their output has been read."""
    if record.cause:
        return record
    if re.match(_WAITED_FOR_A_NODE, record.error or ""):
        return dataclasses.replace(record, cause=records.PEER)
    if cause := _cause(record, failure, manifest):
        return dataclasses.replace(record, cause=cause, error=f"{NAMES[cause]}: {record.error}")
    return record


def is_full(folder: str) -> bool:
    """Whether the folder takes no more data. Only writing tells, since the free space does not show a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_PROBE_BYTES))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in records.NO_SPACE
    return False


def _cause(record: Record, failure: Failure, manifest: Manifest) -> str | None:
    if tracebacks.is_lost_contact(failure.output, failure.exit_code):
        return records.PEER
    text = f"{tracebacks.last_words(failure.output, failure.exit_code)}\n{failure}"
    was_killed = failure.exit_code == 128 + signal.SIGKILL
    # Under a wrapper, the kill is reported among the last lines and is not the exception.
    lost_a_process = was_killed or re.search(_CHILD_KILLED, "\n".join([text, *failure.last_lines]))
    if lost_a_process and oom_kills() > _EARLIER_OOM_KILLS:
        return records.HOST_MEMORY
    if cause := next((cause for cause, sign in _SIGNS.items() if re.search(sign, text)), None):
        return cause
    if re.search(_FAILED_WRITE, text) and is_full(manifest.output):
        return records.DISK_FULL
    return records.LOSS_NOT_FINITE if not was_killed and _has_diverged(record, manifest) else None


def _has_diverged(record: Record, manifest: Manifest) -> bool:
    """Whether the last loss is NaN. After an earlier try it counts only if this one has reported a step."""
    if record.earlier and "last_step" not in (record.timeline or {}):
        return False
    with contextlib.suppress(OSError):
        metrics = stored_metrics.latest_metrics(manifest.output, manifest.fingerprint)
        if name := metric_lines.first_name(metrics, metric_lines.TRAINING_LOSSES):
            return str(metrics[name]).lower() in ("nan", "inf", "-inf", "none")
    return False
