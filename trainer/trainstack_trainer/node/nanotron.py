"""Prepares one try of a nanotron run: its YAML config, and the checkpoint from which it starts."""

from __future__ import annotations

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
from .nanotron_source import Source
from .placement import substitute

KEPT_CONFIG = "nanotron.yaml"
_SPECIAL_WORDS = {"yes", "no", "on", "off", "true", "false", "null"}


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
    _check_starting_point(config["checkpoints"], output)
    source = Source(entry["path"], python, env, children)
    write_config(entry["config"], values, scratch, say, source, prefers_llama=bool(entry.get("prefers_llama")))
    return _activated(env, python) if tokens.token_datasets(config) else env


def _check_starting_point(section: Mapping[str, Any], output: str) -> None:
    """nanotron trains from random weights, without a word, if `resume_checkpoint_path` holds no checkpoint."""
    path, own = str(section.get("resume_checkpoint_path") or ""), Path(output, section["checkpoints_path"])
    # Many configs name their own checkpoint folder, which is empty at first.
    if not path or "://" in path or Path(output, path) == own or checkpoints.latest(own) or checkpoints.named_by(path):
        return
    raise Failure(
        f"resume_checkpoint_path is {path}, which holds no checkpoint; correct it, or remove it to start anew"
    )


def write_config(
    given: Mapping[str, Any],
    values: Mapping[str, str],
    scratch: Path,
    say: Callable[[str], None] = print,
    source: Source | None = None,
    *,
    prefers_llama: bool = False,
) -> Path:
    """Writes the config and returns its path. Each node has a copy, so that no worker reads a half-written file.

    `prefers_llama` is set for a preset, whose class of model is the node's to choose.
    """
    config = substitute(given, values)
    section = config["checkpoints"]
    section["checkpoints_path"] = folder = os.path.join(values["output"], section["checkpoints_path"])
    if own := checkpoints.latest(Path(folder)):
        # A config may start from someone else's weights alone, but its own checkpoint resumes with optimizer and
        # schedule. Before the first step those have no state, and nanotron refuses to load an empty one.
        has_state = int(own.name) > 0
        section.update(resume_checkpoint_path=folder, load_optimizer=has_state, load_lr_scheduler=has_state)
    start = checkpoints.named_by(str(path)) if (path := section.get("resume_checkpoint_path")) else None
    if start:
        say(f"nanotron resumes from {start}")
    if source and prefers_llama:
        _choose_model(config, start, source, say)
    if values["node_rank"] == "0":
        # The kept copy is without the changes below, which hold only for this try.
        Path(values["output"], KEPT_CONFIG).write_text(yaml_text(config), encoding="ascii")
    if start and source:
        _keep_schedule(config, start, source, say)
    links = tokens.link_folders(config, scratch)
    if start and (view := checkpoints.loadable_view(start, links, scratch)):
        section["resume_checkpoint_path"] = str(view)
    (scratch / KEPT_CONFIG).write_text(yaml_text(config), encoding="ascii")
    return scratch / KEPT_CONFIG


def _choose_model(config: dict[str, Any], start: Path | None, source: Source, say: Callable[[str], None]) -> None:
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
        is_llama = source.can_start_llama()
        reason = "this nanotron can initialize one" if is_llama else "nanotron's Llama cannot start from random weights"
    say(f"the model is a {'Llama' if is_llama else 'Qwen2'}, because {reason}")
    if is_llama:
        del model["model_config"]["is_qwen2_config"]
        model["model_config"]["is_llama_config"] = True


def _keep_schedule(config: dict[str, Any], start: Path, source: Source, say: Callable[[str], None]) -> None:
    """Makes up for a bug that raises the learning rate after a resume, near the end of a run up to its peak.

    nanotron then decays towards `min_decay_lr` times the peak over the saved rate. Dividing by that factor beforehand
    restores the whole curve.
    """
    loads = all(config["checkpoints"].get(key, True) for key in ("load_optimizer", "load_lr_scheduler"))
    share = checkpoints.share_of_peak_rate(start) if loads else None
    if share and share != 1 and source.misreads_peak_rate():
        schedule = config["optimizer"]["learning_rate_scheduler"]
        floor = schedule["learning_rate"] if schedule.get("min_decay_lr") is None else schedule["min_decay_lr"]
        schedule["min_decay_lr"] = floor * share
        say(f"nanotron is given min_decay_lr {floor * share:.4g}, which its resumed schedule turns into {floor:.4g}")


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
