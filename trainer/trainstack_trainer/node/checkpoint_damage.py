"""Signs that the save of a checkpoint was cut off. A checkpoint in a format that we do not know counts as whole."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

_MARKER = "checkpoint-is-incomplete.txt"
_TRAINER_STATE = "trainer_state.json"
_SAVED_FIRST = {"config.json", "generation_config.json"}
"""What transformers writes before the weights."""
_MEGATRON_LATEST = "latest_checkpointed_iteration.txt"
_TEMPORARY = re.compile(r"^tmp-checkpoint-|\.(tmp|temp|part|partial)$|-checkpoint-tmp(-[0-9]+)?$")
_NEVER_EMPTY = {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".zip", ".tar", ".npz", ".pkl"}
_ZIP_START = b"PK\x03\x04"
_LONGEST_HEADER_BYTES = 4 << 20


def damage(checkpoint: Path) -> str | None:
    """Why a script could not go on from this file or folder, or None. It raises if that cannot be read."""
    return next(_signs(checkpoint), None)


def _signs(checkpoint: Path) -> Iterator[str]:
    if not checkpoint.exists():
        yield "it is a link to nothing"
    if _TEMPORARY.search(checkpoint.name):
        yield "it has the name of a temporary file"
    if checkpoint.is_dir():
        yield from _folder_signs(checkpoint)
    elif (checkpoint.parent / _MARKER).exists():
        yield f"its folder holds {_MARKER}"
    elif fault := _file_fault(checkpoint):
        yield f"it is {fault}"


def _folder_signs(folder: Path) -> Iterator[str]:
    names = set(os.listdir(folder))
    if _MARKER in names:
        yield f"it holds {_MARKER}"
    if not any(files for _, _, files in os.walk(folder, followlinks=True)):
        yield "it is empty"
    if _TRAINER_STATE not in names and _is_of_a_trainer(folder, names):
        yield f"it has no {_TRAINER_STATE}, which transformers writes last"
    if _is_ahead_of_megatron(folder):
        yield f"{_MEGATRON_LATEST} names an earlier one"
    for inner, _, files in os.walk(folder):
        # Each rank writes a metadata file of its own if the ranks save without collectives.
        if any(name.endswith(".distcp") for name in files) and not any(name.endswith(".metadata") for name in files):
            yield f"it has no {Path(inner, '.metadata').relative_to(folder)}, which PyTorch writes last"
        for path in (Path(inner, name) for name in sorted(files)):
            if fault := _file_fault(path):
                yield f"its {path.relative_to(folder)} is {fault}"


def _is_of_a_trainer(folder: Path, names: set[str]) -> bool:
    """The name alone does not tell, since scripts that use Accelerate give the same name to other files."""
    if not re.fullmatch(r"checkpoint-[0-9]+", folder.name):
        return False
    has_no_weights = {name for name in names if not name.startswith(".")} <= _SAVED_FIRST
    return has_no_weights or "training_args.bin" in names or any(folder.parent.glob(f"checkpoint-*/{_TRAINER_STATE}"))


def _is_ahead_of_megatron(folder: Path) -> bool:
    iteration, latest = re.fullmatch(r"iter_([0-9]+)", folder.name), folder.with_name(_MEGATRON_LATEST)
    if not (iteration and latest.is_file()):
        return False
    saved = latest.read_bytes().strip()
    return saved.isdigit() and int(saved) < int(iteration[1])


def _file_fault(path: Path) -> str | None:
    if not path.is_file():
        return None
    size = path.stat().st_size
    if size == 0:  # Any other empty file may be a mark that the script leaves.
        return "empty" if path.suffix in _NEVER_EMPTY or path.name == _TRAINER_STATE else None
    with path.open("rb") as file:
        start = file.read(8)
        if path.suffix == ".safetensors":
            header_bytes = int.from_bytes(start, "little")
            header = file.read(min(header_bytes, _LONGEST_HEADER_BYTES))
            ends = re.finditer(rb'"data_offsets":\s*\[[0-9]+,\s*([0-9]+)\]', header)
            is_whole = size >= 8 + header_bytes + max((int(end[1]) for end in ends), default=0)
        elif path.name == _TRAINER_STATE:
            file.seek(max(0, size - 8))
            is_whole = bool(re.search(rb"[^ ]}\s*$", file.read()))  # Its inner mappings are indented.
        elif _ZIP_START.startswith(start[:4]) and (size >= 4 or path.suffix in _NEVER_EMPTY):
            import zipfile  # It costs memory that most runs do not need.

            is_whole = zipfile.is_zipfile(file)
        else:
            is_whole = True
    return None if is_whole else "cut short"
