"""Finds this machine's GPUs and free ports, and locks them so that no two runs get the same one."""

from __future__ import annotations

import functools
import os
import random
import shutil
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .gpu_types import same_gpu_type
from .locks import machine_locks, try_lock


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str


@functools.cache
def _installed() -> tuple[Gpu, ...]:
    if not shutil.which("nvidia-smi"):
        return ()
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except subprocess.SubprocessError:
        return ()
    rows = [[cell.strip() for cell in line.split(",", 2)] for line in listing.splitlines()]
    return tuple(Gpu(*row) for row in rows if len(row) == 3)


def real_gpus(gpu_type: str | None = None) -> list[Gpu]:
    """The installed GPUs of this type, limited to those in CUDA_VISIBLE_DEVICES if that is set."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    allowed = [part.strip() for part in (visible or "").split(",") if part.strip()]
    return [
        gpu
        for gpu in _installed()
        if visible is None or any(part == gpu.index or gpu.uuid.startswith(part) for part in allowed)
        if gpu_type is None or same_gpu_type(gpu_type, gpu.name)
    ]


def gpu_locks(gpus: Sequence[Gpu]) -> list[Path]:
    return [machine_locks() / gpu.uuid for gpu in gpus]


def take(locks: Sequence[Path], wanted: int) -> dict[int, int] | None:
    """Take `wanted` of the locks, or none. Returns their descriptors by position in `locks`, or None."""
    held: dict[int, int] = {}
    for position, path in enumerate(locks):
        if len(held) < wanted and (descriptor := try_lock(path)) is not None:
            held[position] = descriptor
    if len(held) == wanted:
        return held
    for descriptor in held.values():
        os.close(descriptor)
    return None


def take_port() -> tuple[int, int]:
    """A free port and its lock's descriptor. The port is outside the kernel's range for outgoing connections."""
    try:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    except OSError:
        low, high = 49152, 65535
    usual = range(20000, 29000)  # torchrun's defaults lie just above.
    ports = [port for port in usual if not low <= port <= high] or [*range(1024, low), *range(high + 1, 65536)]
    for port in random.sample(ports or usual, min(500, len(ports or usual))):
        if (descriptor := try_lock(machine_locks() / f"port-{port}")) is not None:
            with socket.socket() as probe:
                try:
                    probe.bind(("127.0.0.1", port))
                except OSError:
                    os.close(descriptor)
                    continue
            return port, descriptor
    raise OSError("no port is free for the ranks to meet on")
