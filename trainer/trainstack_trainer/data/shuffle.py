"""A shuffle that stores nothing, for data sets whose list of samples alone would fill gigabytes."""

from __future__ import annotations

import hashlib

_ROUNDS = 4


def shuffled(position: int, count: int, seed: int) -> int:
    """The sample at ``position`` of an endless stream that takes all ``count`` samples, in a new order each epoch."""
    epoch, index = divmod(position, count)
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
    # A permutation of a power of four, applied again until it lands in range, is a permutation of the range.
    while (index := _feistel(index, half_bits, f"{seed}/{epoch}")) >= count:
        pass
    return index


def _feistel(value: int, half_bits: int, key: str) -> int:
    left, right = divmod(value, 1 << half_bits)
    for turn in range(_ROUNDS):
        noise = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
        left, right = right, left ^ (int.from_bytes(noise, "little") % (1 << half_bits))
    return left << half_bits | right
