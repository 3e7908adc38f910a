"""Token files in datatrove's ``.ds`` format, and the order in which their windows are read.

The format is little-endian ids back to back, without a header.
"""

from __future__ import annotations

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch

from trainstack_trainer.data.files import reading
from trainstack_trainer.errors import TrainerError

_COMPANIONS = (".ds.index", ".ds.metadata", ".ds.loss")
_ROUNDS = 4


def token_width(vocab: int) -> int:
    """Bytes per token."""
    return 2 if vocab <= 2**16 else 4


def among(files: Sequence[Path]) -> list[Path]:
    """The token files among ``files``. Raises if they are mixed with text files."""
    found = [file for file in files if file.suffix == ".ds"]
    others = [file for file in files if file.suffix != ".ds" and not file.name.endswith(_COMPANIONS)]
    if found and others:
        raise TrainerError(f"the data has both tokens, {found[0]}, and text, {others[0]}; list only one kind")
    return found


class TokenFiles:
    """The files as windows that do not overlap, cut as nanotron cuts them. Each file's remainder is dropped."""

    def __init__(self, files: Sequence[Path], window: int, vocab: int) -> None:
        self._files, self._window, self._vocab = files, window, vocab
        self._widths = [_width(file, vocab) for file in files]
        counts = (_count_tokens(file, width) // window for file, width in zip(files, self._widths))
        self._firsts = [0, *itertools.accumulate(counts)]
        if len(self) == 0:
            raise TrainerError(
                f"no file of the data has the {window} tokens that one sequence needs; "
                "add data, or lower sequence_length"
            )

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> torch.Tensor:
        which = bisect.bisect_right(self._firsts, index) - 1
        file, width = self._files[which], self._widths[which]
        offset = (index - self._firsts[which]) * self._window * width
        # Only this window is mapped: the pages of a lasting map would count as this process's memory once read.
        with reading(file):
            tokens = numpy.array(numpy.memmap(file, f"<u{width}", "r", offset, (self._window,)), dtype=numpy.int64)
        if tokens.max() >= self._vocab:
            raise TrainerError(
                f"{file} has the token {tokens.max()}, but model.vocab is {self._vocab}; "
                "set it to the size of the tokenizer that wrote the file"
            )
        return torch.from_numpy(tokens)


def _width(file: Path, vocab: int) -> int:
    metadata = file.with_name(f"{file.name}.metadata")
    if not metadata.exists():
        return token_width(vocab)
    with reading(metadata):
        _, bar, width = metadata.read_text(errors="replace").partition("\n")[0].strip().rpartition("|")
    if not bar:
        return token_width(vocab)
    if width not in ("2", "4"):
        raise TrainerError(f"{metadata} gives {width!r} bytes a token; its first line must end with |2 or |4")
    return int(width)


def _count_tokens(file: Path, width: int) -> int:
    with reading(file):
        size = file.stat().st_size
    if size % width:
        raise TrainerError(f"{file} has {size} bytes, which is no whole number of {width}-byte tokens; copy it again")
    return size // width


def shuffled(position: int, count: int, seed: int) -> int:
    """The sample at ``position`` of an endless stream that takes all ``count`` samples, in a new order each epoch.

    The order is computed and not stored, because for a large data set the list of samples alone would fill gigabytes.
    """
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
