"""Prepares one try of a nanotron run: its YAML config, and the checkpoint from which it starts."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import nanotron_checkpoints as checkpoints
from . import nanotron_tokens as tokens
from .children import Children
from .environment import search_path
from .errors import Failure
from .manifest import Manifest
from .placement import substitute

KEPT_CONFIG = "nanotron.yaml"
_SPECIAL_WORDS = {"yes", "no", "on", "off", "true", "false", "null"}
_MARKER = b"trainstack-nanotron "
# This finds the package as the training script would, without importing it.
_FIND_PACKAGE = r"""
import importlib.util, sys
sys.path[0] = sys.argv[1]
print("\ntrainstack-nanotron", getattr(importlib.util.find_spec("nanotron"), "origin", None) or "")
"""


def prepare(
    manifest: Manifest, values: Mapping[str, str], python: str, env: dict[str, str], children: Children, scratch: Path
) -> dict[str, str] | None:
    """Writes the config into `scratch`, and returns the workers' environment, or None if nothing is left to train."""
    entry, output, say = manifest.entry, values["output"], children.log.say
    config = substitute(entry["config"], values)
    # An upload, or a script of the user's own, may still have work to do after the last save.
    if os.path.basename(entry["path"]) == "run_train.py" and not config.get("s3_upload"):
        folder, steps = Path(output, config["checkpoints"]["checkpoints_path"]), config["tokens"]["train_steps"]
        if checkpoints.has_last_step(folder, steps, output, manifest.fingerprint, say):
            say(f"an earlier try saved the last step, {steps}, in {folder}; there is nothing left to train")
            return None
    if problem := next(tokens.folder_problems(config, os.getcwd(), on_node=True), None):
        raise Failure(problem)
    for message in tokens.shortages(config, os.getcwd()):
        say(f"warning: {message}")
    probe = functools.partial(_can_start_llama, entry["path"], python, env, children)
    write_config(entry["config"], values, scratch, say, probe if entry.get("prefers_llama") else None)
    return _activated(env, python) if tokens.token_datasets(config) else env


def write_config(
    given: Mapping[str, Any],
    values: Mapping[str, str],
    scratch: Path,
    say: Callable[[str], None] = print,
    can_start_llama: Callable[[], bool] | None = None,
) -> Path:
    """Writes the config and returns its path. Each node has a copy, so that no worker reads a half-written file.

    `can_start_llama` is given for a preset, whose class of model is the node's to choose.
    """
    config = substitute(given, values)
    section = config["checkpoints"]
    section["checkpoints_path"] = folder = os.path.join(values["output"], section["checkpoints_path"])
    if checkpoints.latest(Path(folder)):
        # A config may start from someone else's weights alone, but its own checkpoint resumes with optimizer and
        # schedule.
        section.update(resume_checkpoint_path=folder, load_optimizer=True, load_lr_scheduler=True)
    start = checkpoints.named_by(str(path)) if (path := section.get("resume_checkpoint_path")) else None
    if start:
        say(f"nanotron resumes from {start}")
    if can_start_llama:
        _choose_model(config, start, can_start_llama, say)
    if values["node_rank"] == "0":
        # The kept copy names the real folders, since the links below end with this try.
        Path(values["output"], KEPT_CONFIG).write_text(yaml_text(config), encoding="ascii")
    links = tokens.link_folders(config, scratch)
    if start and (view := checkpoints.loadable_view(start, links, scratch)):
        section["resume_checkpoint_path"] = str(view)
    (scratch / KEPT_CONFIG).write_text(yaml_text(config), encoding="ascii")
    return scratch / KEPT_CONFIG


def _choose_model(
    config: dict[str, Any], start: Path | None, can_start_llama: Callable[[], bool], say: Callable[[str], None]
) -> None:
    """Turns a preset's Qwen2 into a Llama wherever a Llama works, and keeps the class of any saved weights.

    The two classes do not compute quite the same, and earlier releases always wrote a Llama. So a run that could
    train with them must stay one.
    """
    model = config["model"]
    if weights := start or model["init_method"].get("path"):
        is_llama, reason = not checkpoints.is_qwen2(Path(weights)), f"that is the class of {weights}"
    elif "://" in str(config["checkpoints"].get("resume_checkpoint_path")):
        is_llama, reason = True, "the class of a remote checkpoint cannot be read"
    else:
        is_llama = can_start_llama()
        reason = "this nanotron can initialize one" if is_llama else "nanotron's Llama cannot start from random weights"
    say(f"the model is a {'Llama' if is_llama else 'Qwen2'}, because {reason}")
    if is_llama:
        del model["model_config"]["is_qwen2_config"]
        model["model_config"]["is_llama_config"] = True


def _can_start_llama(script: str, python: str, env: Mapping[str, str], children: Children) -> bool:
    stdout = bytearray()
    children.run("the search for nanotron", [python, "-c", _FIND_PACKAGE, os.path.dirname(script)], env, stdout)
    origin = os.fsdecode(bytes(stdout.partition(_MARKER)[2].partition(b"\n")[0]))
    return bool(origin) and has_working_llama(Path(origin).parent)


def has_working_llama(package: Path) -> bool:
    """Whether this copy of nanotron has a Llama, and is free of the bug that stops its random initialization.

    With the bug, the Llama passes the config's `model` section to an initializer that expects the whole config.
    """

    def source(name: str) -> str:
        path = package / name
        return path.read_text(errors="replace") if path.is_file() else ""

    llama, initializer = source("models/llama.py"), source("scaling/parametrization.py")
    passes_section = re.search(r"^[^#\n]*parametrizator_cls\(config=config\.model\)", llama, re.MULTILINE)
    expects_whole = re.search(r"^[^#\n]*= config\.model\.init_method", initializer, re.MULTILINE)
    return bool(llama) and not (passes_section and expects_whole)


def _activated(env: dict[str, str], python: str) -> dict[str, str]:
    """Puts a virtual or conda environment first on PATH. nanotron compiles its data loader with that `python3`."""
    folder = Path(python).parent
    if not any((folder.parent / name).exists() for name in ("pyvenv.cfg", "conda-meta")):
        return env
    return {**env, "PATH": search_path(str(folder), env.get("PATH", os.defpath))}


def yaml_text(document: Mapping[str, Any]) -> str:
    """A JSON value as YAML. JSON text will not do, although it is YAML: PyYAML reads its `1e-08` as a string."""
    return "".join(f"{line}\n" for line in _lines(document))


def _lines(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        items = [(f"{_text(key)}:", item) for key, item in value.items()]
    else:
        items = [("-", item) for item in value]
    for lead, item in items:
        if isinstance(item, (Mapping, list)) and item:
            yield lead
            yield from (f"  {line}" for line in _lines(item))
        else:
            yield f"{lead} {_scalar(item)}"


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return _text(value)
    text = json.dumps(value)
    return text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text


def _text(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) and text.lower() not in _SPECIAL_WORDS:
        return text
    # Python's escapes are all YAML's too, and unlike JSON's they keep a character beyond U+FFFF whole.
    return '"' + text.encode("unicode_escape").decode("ascii").replace('"', '\\"') + '"'
