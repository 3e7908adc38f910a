"""``export: hf``: the trained Llama as a folder that ``from_pretrained`` of ``transformers`` reads.

``python -m trainstack_trainer.export CHECKPOINT [FOLDER]`` makes one from any checkpoint.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from trainstack_trainer import pretrained
from trainstack_trainer.activity import note_activity
from trainstack_trainer.checkpoint_files import load_weights, read_checkpoint
from trainstack_trainer.data.tokenizer import TokenizerFiles, find_tokenizer_of_model
from trainstack_trainer.errors import TrainerError, require
from trainstack_trainer.init_from import noted_context_length
from trainstack_trainer.layout import whole
from trainstack_trainer.models.llama import Llama
from trainstack_trainer.options import LlamaOptions, LlamaShape, Options
from trainstack_trainer.ranks import Ranks
from trainstack_trainer.run import Run

if TYPE_CHECKING:  # The workloads import this module.
    from trainstack_trainer.workloads.sequences import Sequences

FORMAT = 1
ORIGIN = "trainstack.json"
_BYTE_VALUES = 256
SHARD_BYTES = 2**30
"""The most that one file of weights holds, unless a single tensor is larger. Rank 0 has one file in memory."""


def check_export(options: Options) -> None:
    """Fail at the start if the export would fail at the end for want of its library."""
    if isinstance(options, LlamaOptions) and options.export:
        require("safetensors.torch", "export")


@dataclass(frozen=True)
class _Export:
    """What an export says besides its weights."""

    shape: LlamaShape
    context_length: int
    tokenizer: TokenizerFiles | None
    is_bytes: bool
    is_fine_tuned: bool
    origin: dict[str, Any]


def export_model(
    options: LlamaOptions, sequences: Sequences, model: nn.Module, run: Run, ranks: Ranks, has_trained: bool
) -> None:
    """Write ``hf/`` in the output folder, unless this run already has. All ranks call this.

    A try that ``has_trained`` always writes it: after a damaged checkpoint it may have reached other weights.
    """
    folder = run.output / "hf"
    origin = {"format": FORMAT, "fingerprint": run.fingerprint, "step": options.steps}
    if not options.export or ranks.broadcast(ranks.is_first and not has_trained and _origin(folder) == origin):
        return
    shards = _shards(model, options.model.tied)
    if ranks.is_first:
        context = max(options.sequence_length, noted_context_length(options.init_from, run.output))
        tokenizer, is_fine_tuned = sequences.tokenizer(), bool(options.init_from)
        _write(folder, shards, _Export(options.model, context, tokenizer, sequences.is_bytes, is_fine_tuned, origin))
        return
    # Rank 0 gathers the tensors in this order as it writes them.
    for shard in shards:
        for tensor in shard.values():
            whole(tensor)


def export_checkpoint(path: Path, folder: Path | None = None) -> None:
    """Export a checkpoint in this process alone, by default to ``hf/`` in the output folder that it is in."""
    if not pretrained.is_checkpoint(path):
        raise TrainerError(f"{path} is not a checkpoint; name a folder such as checkpoints/FINGERPRINT/step-00000100")
    output = path.parent.parent.parent
    if folder is None and path.parent.parent.name != "checkpoints":
        raise TrainerError(f"{path} is not in a run's output folder; also name the folder to write")
    checkpoint = read_checkpoint(path)
    shape, options = checkpoint.shape, checkpoint.options
    with tempfile.TemporaryDirectory() as cache:
        tokenizer = find_tokenizer_of_model(str(path), Path(cache))
    if checkpoint.data:
        is_bytes = checkpoint.data.get("tokenizer") == "bytes"
    else:  # The first release's checkpoints do not say whether `data` was text or tokens.
        is_bytes = not options.get("data") or shape.vocab == _BYTE_VALUES
    with torch.device("meta"):
        model = Llama(shape)
    model.to_empty(device="cpu").tie()
    load_weights(path, model)
    source = options.get("init_from")
    context = max(options["sequence_length"], noted_context_length(source, output))
    origin = {"format": FORMAT, "fingerprint": checkpoint.fingerprint, "step": checkpoint.step}
    export = _Export(shape, context, tokenizer, is_bytes, bool(source), origin)
    _write(folder or output / "hf", _shards(model, shape.tied), export)


def _write(folder: Path, shards: list[dict[str, torch.Tensor]], export: _Export) -> None:
    """The folder appears whole or not at all."""
    draft = folder.with_name(f".{folder.name}-incomplete")
    texts = _settings(export)
    library = require("safetensors", "export")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")
        _write_weights(shards, draft)
        earlier = _publish(draft, folder)
    except (OSError, library.SafetensorError) as error:
        raise TrainerError(
            f"cannot write {folder} ({error}); check the free space and try again, which repeats no training"
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    lacking = "" if "tokenizer.json" in texts else ", without a tokenizer, since the run does not name one"
    replacing = f", in place of the export of step {earlier.get('step')}" if isinstance(earlier, dict) else ""
    print(f"exported step {export.origin['step']} to {folder}{replacing}{lacking}", flush=True)


def _origin(folder: Path) -> Any:
    try:
        return json.loads((folder / ORIGIN).read_bytes())
    except (OSError, ValueError):
        return None


def _shards(model: nn.Module, tied: bool) -> list[dict[str, torch.Tensor]]:
    """The model's tensors, still divided among the ranks, grouped into files under the names of ``transformers``."""
    shards: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in cast("dict[str, torch.Tensor]", get_model_state_dict(model)).items():
        if tied and name == "lm_head.weight":
            continue
        if size and size + _count_bytes(tensor) > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][pretrained.their_name(name)] = tensor
        size += _count_bytes(tensor)
    return shards


def _count_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _write_weights(shards: list[dict[str, torch.Tensor]], draft: Path) -> None:
    save_file = require("safetensors.torch", "export").save_file
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else pretrained.WEIGHTS
        save_file(
            {name: whole(tensor).cpu().contiguous() for name, tensor in shard.items()}, draft / file, {"format": "pt"}
        )
        # The library may make the file private, and then the user's team could read all but the weights.
        shutil.copymode(draft / ORIGIN, draft / file)
        files.update(dict.fromkeys(shard, file))
        note_activity("exporting")
    if len(shards) > 1:
        total = sum(_count_bytes(tensor) for shard in shards for tensor in shard.values())
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (draft / pretrained.WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def _publish(draft: Path, folder: Path) -> Any:
    """Returns the origin of the export that it has replaced, or None."""
    for file in draft.iterdir():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
        note_activity("exporting")
    aside = folder.with_name(f"{folder.name}-before-{os.urandom(3).hex()}")
    # An earlier export can be made again from its run's checkpoint. Anything else under this name is the user's.
    earlier = _origin(folder)
    if os.path.lexists(folder):
        folder.rename(aside)
    draft.rename(folder)
    if earlier is not None:
        shutil.rmtree(aside, ignore_errors=True)
    elif os.path.lexists(aside):
        print(f"{folder} was not an export of trainstack's, and is now {aside}", flush=True)
    return earlier


def _settings(export: _Export) -> dict[str, str]:
    """The text of each file beside the weights."""
    tokenizer, context = export.tokenizer, export.context_length
    # Without an explicit null, `transformers` takes the ids 1 and 2, and would end a text at whatever token 2 is.
    end = tokenizer.end_id if tokenizer else None
    config = {**pretrained.to_config(export.shape), "max_position_embeddings": context}
    settings: dict[str, Any] = {
        pretrained.CONFIG: {**config, "bos_token_id": None, "eos_token_id": end},
        ORIGIN: export.origin,
        "generation_config.json": {"eos_token_id": end, "pad_token_id": end},
    }
    if tokenizer:
        settings.update(_tokenizer_settings(tokenizer, export.is_fine_tuned))
    elif export.is_bytes:
        settings.update({"tokenizer.json": _byte_tokenizer(), "tokenizer_config.json": {}})
    if "tokenizer.json" in settings:
        # This class takes `tokenizer.json` as it is, as training did. A model's own class may rebuild it differently.
        settings["tokenizer_config.json"].update(
            tokenizer_class="PreTrainedTokenizerFast",
            model_input_names=["input_ids", "attention_mask"],
            model_max_length=context,
            clean_up_tokenization_spaces=False,
        )
    texts = {name: json.dumps(value, indent=2) for name, value in settings.items()}
    return {**(tokenizer.files if tokenizer else {}), **texts}


def _tokenizer_settings(tokenizer: TokenizerFiles, is_fine_tuned: bool) -> dict[str, Any]:
    found = {name: json.loads(text) for name, text in tokenizer.files.items() if name.endswith(".json")}
    config = found.setdefault("tokenizer_config.json", {})
    config.pop("auto_map", None)
    if tokenizer.end_token:
        config["eos_token"] = tokenizer.end_token
        found.get("special_tokens_map.json", {})["eos_token"] = tokenizer.end_token
    found["tokenizer.json"].update(padding=None, truncation=None)
    if not is_fine_tuned:
        # Training adds no start token, so a prompt must not begin with one that the model has never seen.
        found["tokenizer.json"]["post_processor"] = None
        config.pop("add_bos_token", None)
        config.pop("add_eos_token", None)
    return found


def _byte_tokenizer() -> dict[str, Any]:
    """A ``tokenizer.json`` in which each byte of the text's UTF-8 is the token of that number."""
    # The byte-level alphabet writes a visible byte as itself, and the others as the characters from 256 on.
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    vocabulary = {chr(byte if byte in visible else next(others)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m trainstack_trainer.export", description="Export a Llama's checkpoint.")
    parser.add_argument("checkpoint", help="a folder such as checkpoints/FINGERPRINT/step-00000100")
    parser.add_argument("folder", nargs="?", help="where to write; by default, it replaces the run's own hf/")
    given = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # One process is what we mean.
    path, *named = (Path(os.path.abspath(each)) for each in (given.checkpoint, given.folder) if each is not None)
    try:
        if named and os.path.lexists(named[0]) and _origin(named[0]) is None:
            raise TrainerError(f"{named[0]} exists, and is not an earlier export; name a new folder")
        export_checkpoint(path, *named)
    except TrainerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
