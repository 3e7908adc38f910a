"""How a snapshot gets to the pods: in a ConfigMap, or through `code_store`."""

import functools
import io
from dataclasses import dataclass
from pathlib import Path

from trainstack.code.snapshot import pack
from trainstack.kubernetes.settings import Cluster
from trainstack.planning.identity import Code
from trainstack.planning.names import digest
from trainstack.planning.plan import RunPlan

MAX_INLINE_BYTES = 900 * 1024  # A ConfigMap holds 1 MiB.
_HEADER_BYTES = 200  # A bound on what a file's header adds once compressed.


@dataclass(frozen=True)
class Delivery:
    address: str
    """The ConfigMap's name, or the key in the bucket."""
    in_store: bool


def delivery(cluster: Cluster, run: RunPlan, code: Code) -> Delivery:
    """Decided by the size before compression, which no version of zlib can change."""
    name = f"code-{digest([code.label, code.digest])[:16]}"
    if cluster.code_store and not _surely_fits(code):
        return Delivery(cluster.code_store.key(f"{cluster.namespace}/{run.stack_id}/{name}.tar.gz"), True)
    return Delivery(f"{run.stack_id}-{name}", False)


def excess(cluster: Cluster, code: Code) -> int | None:
    """The size of a snapshot that has no way to the pods."""
    if cluster.code_store or _surely_fits(code):
        return None
    size = len(archive(code)) if code.size < 30 * MAX_INLINE_BYTES else code.size
    return size if size > MAX_INLINE_BYTES else None


def archive(code: Code) -> bytes:
    return _archive(code.folder, tuple(code.files), code.digest)


@functools.lru_cache(4)
def _archive(folder: str, names: tuple[str, ...], expected: str) -> bytes:
    stream = io.BytesIO()
    pack(Path(folder), names, expected, stream)
    return stream.getvalue()


def _surely_fits(code: Code) -> bool:
    return code.size + _HEADER_BYTES * len(code.files) <= MAX_INLINE_BYTES
