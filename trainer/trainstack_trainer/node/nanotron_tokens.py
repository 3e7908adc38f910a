"""The token folders of a nanotron config: checks that preview and the node share, and the links that nanotron needs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_LINK_PREFIX = re.compile(r"^.*/s3-link-\d+(?=/)")
_STATED = ("tokenizer_name", "vocab_size", "token_size_in_bytes")


def token_datasets(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The `dataset` section of each stage that reads token folders."""
    sections = (stage["data"].get("dataset") for stage in config.get("data_stages") or ())
    return [section for section in sections if isinstance(section, dict) and section.get("dataset_folder")]


def folder_problems(config: Mapping[str, Any], base: str | None, *, on_node: bool) -> Iterator[str]:
    """Why nanotron could not read the config's token folders. Relative paths are taken from `base`, if there is one.

    Away from the node, a folder that cannot be listed is no problem, since the node may have it.
    """
    tokenizer = (config.get("tokenizer") or {}).get("tokenizer_name_or_path")
    for dataset in token_datasets(config):
        listings = {name: _listing(name, base) for name in _folders(dataset)}
        if dataset is _last_dataset(config) and not dataset.get("use_old_brrr_dataloader"):
            unread = [name for name, files in listings.items() if files is None and "://" not in name]
            if on_node and unread:
                yield f"the token folder {unread[0]} cannot be read on this node. Check its path and the run's mounts."
                continue
            for name, files in listings.items():
                if files is not None and not _ending(files, ".ds"):
                    yield f"the token folder {name} has no *.ds file. Name the folder that holds them, not its parent."
        found = {name: metadata for name, files in listings.items() if (metadata := _metadata(files or []))}
        is_all_seen = on_node or None not in listings.values()
        if not found and is_all_seen and not all(dataset.get(key) for key in _STATED):
            line = f"{tokenizer or 'TOKENIZER'}|2"
            yield (
                f"no *.metadata file in {', '.join(listings)} names a tokenizer, and nanotron needs one. "
                f"Add a file whose first line is the tokenizer and the bytes per token, such as `{line}`."
            )
        yield from _mismatches(found, dataset.get("tokenizer_name") or tokenizer, dataset.get("token_size_in_bytes"))


def absent_folders(config: Mapping[str, Any], base: str | None) -> list[str]:
    """The token folders that nanotron would read, and that cannot be listed here."""
    names = _folders(_last_dataset(config)) if _last_dataset(config) in token_datasets(config) else []
    return [
        name for name in names if "://" not in name and (base or os.path.isabs(name)) and _listing(name, base) is None
    ]


def _mismatches(found: Mapping[str, tuple[str, int]], tokenizer: str | None, width: int | None) -> Iterator[str]:
    for folder, (own_tokenizer, own_width) in found.items():
        tokenizer, width = tokenizer or own_tokenizer, width or own_width
        if own_tokenizer != tokenizer:
            yield (
                f"the *.metadata file in {folder} names the tokenizer {own_tokenizer}, and the run has {tokenizer}. "
                "nanotron compares them letter for letter. Change `tokenizer`, or the file if both mean the same."
            )
        elif own_width != width:
            yield f"{folder} has {own_width} bytes per token, and the rest of its stage has {width}. Tokenize it again."


def shortages(config: Mapping[str, Any], base: str | None) -> Iterator[str]:
    """The token folders that a run of one stage would exhaust. nanotron does not start a second epoch."""
    datasets = token_datasets(config)
    if not datasets or len(config["data_stages"]) > 1 or datasets[0].get("use_old_brrr_dataloader"):
        return
    tokens, folders = config["tokens"], _folders(datasets[0])
    batch = tokens["micro_batch_size"] * tokens["batch_accumulation_per_replica"] * config["parallelism"]["dp"]
    weights = datasets[0].get("dataset_weights") or [1] * len(folders)
    if not isinstance(weights, list) or not all(isinstance(each, (int, float)) for each in weights) or not sum(weights):
        return
    for name, weight in zip(folders, weights):
        files = _listing(name, base) or []
        if _ending(files, ".ds") and (metadata := _metadata(files)):
            sequence_bytes = metadata[1] * (tokens["sequence_length"] + 1)
            held = sum(file.stat().st_size // sequence_bytes for file in _ending(files, ".ds"))
            needed = int(tokens["train_steps"] * batch * weight / sum(weights))
            if held < needed:
                yield (
                    f"the token folder {name} holds {held:,} sequences, and the run reads {needed:,} from it. "
                    "nanotron fails where the data ends. Lower `steps`, or add data."
                )


def link_folders(config: Mapping[str, Any], scratch: Path) -> dict[str, str]:
    """Replaces the token folders in the config with links in `scratch`. Returns the links by the folders' paths.

    After the first step, nanotron refuses any folder without "s3" in its path. A link's path has that, and it ends in
    the folder's own path, so that a later try can tell which folder a checkpoint means.
    """
    links: dict[str, str] = {}

    def linked(name: str) -> str:
        if "s3" in name or not os.path.isdir(name):
            return name
        folder = os.path.abspath(name)
        if folder not in links:
            link = Path(scratch, f"s3-link-{len(links)}", folder.lstrip("/"))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.realpath(name))
            links[folder] = str(link)
        return links[folder]

    for dataset in token_datasets(config):
        names = [linked(name) for name in _folders(dataset)]
        dataset["dataset_folder"] = names if isinstance(dataset["dataset_folder"], list) else names[0]
    return links


def current_name(saved: str, links: Mapping[str, str]) -> str:
    """This try's name for a folder that a checkpoint names, whether by its own path or by an earlier try's link."""
    name = _LINK_PREFIX.sub("", saved)
    return links.get(os.path.abspath(name), name)


def _folders(dataset: Mapping[str, Any]) -> list[str]:
    given = dataset["dataset_folder"]
    return [str(name) for name in (given if isinstance(given, list) else [given])]


def _last_dataset(config: Mapping[str, Any]) -> Any:
    """nanotron loads only the last stage's data, so the folders of earlier stages may be gone."""
    return max(config["data_stages"], key=lambda stage: stage["start_training_step"])["data"].get("dataset")


def _listing(name: str, base: str | None) -> list[Path] | None:
    """The folder's visible files, or None if it cannot be listed."""
    if base is None and not os.path.isabs(name):
        return None
    try:
        return sorted(path for path in Path(base or "", name).iterdir() if not path.name.startswith("."))
    except (OSError, ValueError):
        return None


def _ending(files: list[Path], suffix: str) -> list[Path]:
    return [file for file in files if file.suffix == suffix and os.path.isfile(file)]


def _metadata(files: list[Path]) -> tuple[str, int] | None:
    """The tokenizer and the bytes per token, from the first line of the first *.metadata file."""
    try:
        with _ending(files, ".metadata")[0].open(errors="replace") as file:
            found = re.fullmatch(r"([^|]+)\|([1-9][0-9]*)", file.readline(4096).strip())
    except (IndexError, OSError):
        return None
    return (found[1], int(found[2])) if found else None
