"""Finds this machine's GPUs and free ports, and locks them so that no two runs get the same one."""

from __future__ import annotations

import functools
import itertools
import os
import random
import re
import shutil
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .gpu_types import same_gpu_type
from .locks import machine_locks, try_lock

_CARD = re.compile(r"GPU \d+: (.+) \(UUID: ")
_SLICE = re.compile(r"\s+(MIG \S+)\s+Device\s+\d+: \(UUID: (MIG-[^)\s]+)\)")
_NVIDIA_SMI_SECONDS = 60

DEVICE_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
"""Makes CUDA count the cards as nvidia-smi does. By default it puts the fastest first."""


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one."""

    index: str
    """nvidia-smi's number for a card. A slice has none."""
    uuid: str
    name: str
    selector: str
    """What names it in CUDA_VISIBLE_DEVICES, under `DEVICE_ORDER`."""


def _nvidia_smi(*arguments: str) -> tuple[list[str], str]:
    """The lines that it prints, and what went wrong, if anything. With one failed card it still lists the others."""
    if not shutil.which("nvidia-smi"):
        return [], "only NVIDIA's GPUs are found, and `nvidia-smi` is not on PATH"
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, errors="replace", timeout=_NVIDIA_SMI_SECONDS
        )
    except (OSError, subprocess.SubprocessError) as error:
        return [], f"`nvidia-smi` gave no answer: {error}"
    lines = done.stdout.splitlines()
    if not done.returncode:
        return lines, ""
    said = " ".join(line for line in (*lines, *done.stderr.splitlines()) if not _card_row(line))
    return lines, f"`nvidia-smi` exited with code {done.returncode}: {' '.join(said.split())[:300]}".rstrip(":. ")


def _card_row(line: str) -> list[str] | None:
    row = [cell.strip() for cell in line.split(",", 2)]
    # What nvidia-smi cannot read, it prints as a remark in brackets, such as [GPU is lost].
    return row if len(row) == 3 and row[0].isdigit() and not any(cell.startswith("[") for cell in row) else None


@functools.cache
def _installed() -> tuple[tuple[Gpu, ...], str]:
    """The cards, and why there may be more."""
    lines, trouble = _nvidia_smi("--query-gpu=index,uuid,name", "--format=csv,noheader")
    rows = filter(None, map(_card_row, lines))
    # CUDA may not count a card that has failed, and the numbers of the others would then differ.
    return tuple(Gpu(index, uuid, name, uuid if trouble else index) for index, uuid, name in rows), trouble


@functools.cache
def _slices() -> tuple[Gpu, ...]:
    found, card = [], ""
    for line in _nvidia_smi("-L")[0]:
        if match := _CARD.match(line):
            card = match[1]
        elif match := _SLICE.match(line):
            found.append(Gpu("", match[2], f"{card} {match[1]}", match[2]))
    return tuple(found)


def _named(item: str) -> Gpu | None:
    """The one device that an item of CUDA_VISIBLE_DEVICES names, by its number or by the start of its UUID."""
    known = _slices() if item.startswith("MIG-") else _installed()[0]
    exact = [gpu for gpu in known if item in (gpu.index, gpu.uuid)]
    found = exact or [gpu for gpu in known if item and gpu.uuid.startswith(item)]
    return found[0] if len(found) == 1 else None


def _visible() -> tuple[list[Gpu], list[str]]:
    """The devices that CUDA shows, and the items of CUDA_VISIBLE_DEVICES from the first invalid one, where it stops."""
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    if text is None:
        return list(_installed()[0]), []
    items = [item.strip() for item in text.split(",")]
    named = list(itertools.takewhile(bool, map(_named, items)))
    return [gpu for gpu in dict.fromkeys(named) if gpu], items[len(named) :]


def real_gpus(gpu_type: str | None = None) -> list[Gpu]:
    """The GPUs of this type, limited to those in CUDA_VISIBLE_DEVICES if that is set. Only there do slices count."""
    return [gpu for gpu in _visible()[0] if gpu_type is None or same_gpu_type(gpu_type, gpu.name)]


def hidden_by_mistake() -> str:
    """Says so if an invalid item of CUDA_VISIBLE_DEVICES hides GPUs that are named after it."""
    rest = _visible()[1]
    if not any(map(_named, rest)):
        return ""
    return f"CUDA ignores all that follows {rest[0]!r} in CUDA_VISIBLE_DEVICES, since that names no GPU"


def why_fewer() -> str:
    """What may keep GPUs of this machine from being found, or nothing."""
    return "; ".join(filter(None, [_installed()[1], hidden_by_mistake()]))


def gpu_locks(gpus: Sequence[Gpu]) -> list[Path]:
    # Older drivers name a slice MIG-GPU-UUID/1/0.
    return [machine_locks() / gpu.uuid.replace("/", "-") for gpu in gpus]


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
