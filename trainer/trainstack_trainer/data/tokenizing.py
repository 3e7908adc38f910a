"""Tokenizes text with a Hugging Face tokenizer into a cached token file, which later tries of the run reuse."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy

from trainstack_trainer.data.files import make_once, reading
from trainstack_trainer.data.text import documents, is_json_lines
from trainstack_trainer.data.token_files import token_width
from trainstack_trainer.errors import TrainerError, require

_USUAL_END_TOKENS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]")
_PIECE_CHARACTERS = 2**18
_PIECES_AT_ONCE = 64


def tokenize(files: Sequence[Path], column: str, name: str, vocab: int, cache: Path) -> Path:
    """The files as one token file. A plain file is one document, and so is a line of JSON Lines."""
    identity = json.dumps([name, column, vocab, [_stamp(file) for file in files]])
    path = cache / f"tokens-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.ds"

    def write(output: BinaryIO) -> None:
        tokenizer = _load(name, vocab)
        end, pieces = _end_of_document(tokenizer, name), _pieces(files, column)
        while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            encodings = tokenizer.encode_batch([text for text, _ in batch], add_special_tokens=False)
            for encoding, (_, last) in zip(encodings, batch):
                ids = encoding.ids + end if last else encoding.ids
                output.write(numpy.array(ids, dtype=f"<u{token_width(vocab)}").tobytes())

    make_once(path, write)
    return path


def _stamp(file: Path) -> tuple[str, int, int]:
    with reading(file):
        status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns


def _pieces(files: Sequence[Path], column: str) -> Iterator[tuple[str, bool]]:
    """Yields the text in pieces of bounded size, each with whether it ends a document."""
    for file in files:
        if is_json_lines(file):
            yield from ((document, True) for document in documents(file, column))
            continue
        with reading(file), file.open(encoding="utf-8", errors="replace", newline="") as text:
            while lines := text.readlines(_PIECE_CHARACTERS):
                yield "".join(lines), False
        yield "", True


def _load(name: str, vocab: int) -> Any:
    library = require("tokenizers", "tokenizer")
    path = Path(name).expanduser()
    try:
        if path.exists() or path.suffix == ".json":
            tokenizer = library.Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = library.Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises nothing more specific.
        raise TrainerError(
            f"cannot load the tokenizer {name}: {' '.join(str(error).split())}; "
            "give a tokenizer.json, its folder, or a name on the Hugging Face Hub that the nodes can reach"
        ) from None
    if hasattr(tokenizer, "compile"):  # From version 1 on, only a compiled tokenizer can encode.
        tokenizer.padding = tokenizer.truncation = None
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()
        tokenizer.no_truncation()
    if (size := max(tokenizer.get_vocab().values()) + 1) > vocab:
        raise TrainerError(f"the tokenizer {name} has {size} tokens, but model.vocab is {vocab}; raise it to {size}")
    return tokenizer


def _end_of_document(tokenizer: Any, name: str) -> list[int]:
    ids = (tokenizer.token_to_id(token) for token in (*_configured_end(Path(name).expanduser()), *_USUAL_END_TOKENS))
    return [found for found in ids if found is not None][:1]


def _configured_end(path: Path) -> list[str]:
    try:
        token = json.loads(((path if path.is_dir() else path.parent) / "tokenizer_config.json").read_bytes())[
            "eos_token"
        ]
        return [str(token["content"] if isinstance(token, dict) else token)]
    except (OSError, ValueError, KeyError, TypeError):
        return []
