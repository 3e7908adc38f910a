"""A Llama's training sequences, each one token longer than its input."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import torch

from trainstack_trainer.data import token_files
from trainstack_trainer.data.text import read_text, text_files
from trainstack_trainer.data.token_files import shuffled
from trainstack_trainer.data.tokenizing import tokenize
from trainstack_trainer.errors import TrainerError
from trainstack_trainer.options import LlamaOptions
from trainstack_trainer.workloads.base import Share

_BYTE_VALUES = 256


class Sequences(Protocol):
    def take(self, step: int, share: Share, generator: torch.Generator) -> torch.Tensor: ...


def open_sequences(options: LlamaOptions, cache: Path) -> Sequences:
    files = text_files(options.data)
    if tokens := token_files.among(files):
        return _Tokens(tokens, options)
    if options.tokenizer:
        return _Tokens([tokenize(files, options.text_column, options.tokenizer, options.model.vocab, cache)], options)
    return _Bytes(options)


class _Tokens:
    """Sequences from token files. Each window is used once an epoch, in shuffled order."""

    def __init__(self, files: list[Path], options: LlamaOptions) -> None:
        self._windows = token_files.TokenFiles(files, options.sequence_length + 1, options.model.vocab)
        self._seed = options.seed

    def take(self, step: int, share: Share, generator: torch.Generator) -> torch.Tensor:
        positions = share.of(torch.arange(share.global_size)) + (step - 1) * share.global_size
        return torch.stack([self._windows[shuffled(at, len(self._windows), self._seed)] for at in positions.tolist()])


class _Bytes:
    """Sequences from random offsets in the text, with one token for each byte."""

    def __init__(self, options: LlamaOptions) -> None:
        if (vocab := options.model.vocab) < _BYTE_VALUES:
            raise TrainerError(f"model.vocab is {vocab}; text read as bytes needs at least {_BYTE_VALUES}")
        text = read_text(options.data, options.text_column)
        if len(text) <= options.sequence_length:
            raise TrainerError(
                f"the data has {len(text)} bytes, and one sequence needs {options.sequence_length + 1}; "
                "add text to data, or lower sequence_length"
            )
        self._windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, options.sequence_length + 1, 1)

    def take(self, step: int, share: Share, generator: torch.Generator) -> torch.Tensor:
        starts = torch.randint(len(self._windows), (share.global_size,), generator=generator)
        return self._windows[share.of(starts)].long()
