"""Reads the scalars in a TensorBoard event file as it grows.

A record is a length of 8 bytes, its checksum, an `Event` in the encoding of Protocol Buffers, and its checksum.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import struct
from collections.abc import Iterator

from .points import Point

_BLOCK_BYTES = 64 * 1024
_RECORD_BYTES = 32 * 1024
"""Larger records hold images and the like, and are not read."""
_SKIMMED_RECORDS = 50
# The high bytes of a length, the length's checksum, and the key of the time with which every event starts.
_LIKE_A_HEADER = re.compile(rb"\0{4}(?=.{4}\x09)", re.DOTALL)
_EVENT_STEP, _EVENT_SUMMARY = 2, 5
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_TYPE, _TENSOR_SHAPE, _TENSOR_CONTENT = 1, 2, 4
_TENSOR_TYPES = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10)}
"""For float, double, int32 and int64: the layout, and the field that has the value if the content does not."""


@dataclasses.dataclass
class EventFile:
    offset: int = 0

    def skip(self, descriptor: int, size: int) -> None:
        self.offset = size

    def read(self, descriptor: int, size: int, skim: bool) -> list[Point] | None:
        """The points of the next block, or None if there is nothing new. An unfinished record is left for later."""
        if size < self.offset:
            self.offset = 0
        records, used = _split(os.pread(descriptor, _BLOCK_BYTES, self.offset), size - self.offset)
        if not used:
            return None
        self.offset += used
        if skim:
            older, last = records[:-_SKIMMED_RECORDS], records[-_SKIMMED_RECORDS:]
            records = [record for record in older if b"val" in record][-_SKIMMED_RECORDS:] + last
        points: list[Point] = []
        for step, tag, value in (scalar for record in records for scalar in _checked_scalars(record)):
            # Lightning writes a placeholder, and Megatron writes each metric again with samples in place of steps.
            if (tag == "hp_metric" and value == -1) or tag.endswith((" vs samples", " vs tokens")) or tag == "step":
                continue
            if not points or points[-1]["step"] != step or tag in points[-1]:
                points.append({"step": step})
            points[-1][tag] = value
        return points


def _split(block: bytes, available: int) -> tuple[list[bytes], int]:
    """The records that start a block, each with its checksum, and how many bytes of the file they account for."""
    records, at = [], 0
    while at + 12 <= len(block):
        length = _length(block[at : at + 12])
        if length is None:
            at = _next_header(block, at + 1)
            if at + 13 > len(block):
                break
            continue
        end = at + length + 16
        if end > (available if length > _RECORD_BYTES else len(block)):
            break
        if length <= _RECORD_BYTES:
            records.append(block[at + 12 : end])
        at = end
    return records, at


def _next_header(block: bytes, start: int) -> int:
    """Where a record may start after damage. A header may begin in the block's last 12 bytes."""
    found = _LIKE_A_HEADER.search(block, start + 4)
    return found.start() - 4 if found else max(start - 1, len(block) - 12)


@functools.lru_cache(maxsize=1024)
def _length(header: bytes) -> int | None:
    return int.from_bytes(header[:8], "little") if _checksum(header[:8]) == header[8:] else None


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow's records have it."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _checked_scalars(record: bytes) -> list[tuple[int, str, float]]:
    try:
        scalars = list(_scalars(record[:-4]))
    except (IndexError, ValueError, struct.error):
        return []
    return scalars if scalars and _checksum(record[:-4]) == record[-4:] else []


def _scalars(data: bytes) -> Iterator[tuple[int, str, float]]:
    event = dict(_fields(data))
    step = _varint(event.get(_EVENT_STEP, b"\0"))
    for _, encoded in _fields(event.get(_EVENT_SUMMARY, b"")):
        fields = dict(_fields(encoded))
        if _VALUE_SIMPLE in fields:
            value = _unpack("<f", fields[_VALUE_SIMPLE])
        else:
            value = _tensor_value(dict(_fields(fields.get(_VALUE_TENSOR, b""))))
        if value is not None:
            yield step, fields.get(_VALUE_TAG, b"").decode(errors="replace"), value


def _tensor_value(tensor: dict[int, bytes]) -> float | None:
    layout, field = _TENSOR_TYPES.get(_varint(tensor.get(_TENSOR_TYPE, b"\0")), ("", 0))
    if not layout or tensor.get(_TENSOR_SHAPE):
        return None
    if _TENSOR_CONTENT in tensor:
        return _unpack(layout, tensor[_TENSOR_CONTENT])
    if field not in tensor:
        return None
    return _unpack(layout, tensor[field]) if layout in ("<f", "<d") else _varint(tensor[field])


def _unpack(layout: str, data: bytes) -> float | None:
    (value,) = struct.unpack(layout, data)
    # Further digits of a 32-bit float are noise.
    return float(f"{value:.7g}") if layout == "<f" else float(value)


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each field of a message."""
    at = 0
    while at < len(data):
        key, start = _read_varint(data, at)
        if key & 7 == 0:
            at = _read_varint(data, start)[1]
        elif key & 7 == 2:
            length, start = _read_varint(data, start)
            at = start + length
        else:
            at = start + (8 if key & 7 == 1 else 4)
        yield key >> 3, data[start:at]


def _varint(data: bytes) -> int:
    value = _read_varint(data, 0)[0]
    return value - 2**64 if value >= 2**63 else value


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at this place, and the place after it."""
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number of more than 64 bits")
