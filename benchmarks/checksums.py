"""The time of a save with checksums, against PyTorch's plain save of the same tensors. Both wait for the disk."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.state_dict import get_state_dict

from benchmarks.comparing import compare, medians
from trainstack_trainer.checkpoint_files import Checkpoint, find_damage, write_tensors
from trainstack_trainer.models.llama import Llama
from trainstack_trainer.options import LlamaShape
from trainstack_trainer.ranks import Ranks, join_ranks

_SHAPE = LlamaShape(layers=4, hidden=512, heads=8, kv_heads=8, ffn=2048, vocab=8192)
_ROUNDS = 61


def measure(folder: Path, ranks: Ranks) -> bool:
    model = Llama(_SHAPE)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()

    def plain() -> None:
        shutil.rmtree(folder / "plain", ignore_errors=True)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        state_dict_saver.save(state, checkpoint_id=folder / "plain")

    def ours() -> None:
        shutil.rmtree(folder / "ours", ignore_errors=True)
        write_tensors(folder / "ours", model, optimizer, ranks)

    files = write_tensors(folder / "verified", model, optimizer, ranks)
    saved = Checkpoint(folder / "verified", 1, 0.0, files=files)
    seconds = medians({"with checksums": ours, "plain": plain, "verifying": lambda: find_damage(saved, ranks)}, _ROUNDS)
    size_mb = sum(each["bytes"] for each in files.values()) / 1e6
    print(f"verifying {size_mb:.0f} MB from the page cache: {seconds['verifying']:.2f} s")
    return compare(seconds, "with checksums", "plain", 1.1)


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as name, join_ranks(torch.device("cpu"), 1) as group:
        met = measure(Path(name), group)
    sys.exit(not met)
