"""The built-in Llama on one GPU: its speed against `transformers`, and its peak memory against preview's estimate.

The cases need a GPU with 80 GB. Name `speed` or `memory` to run only that part.
"""

import gc
import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.comparing import medians
from benchmarks.contestants.transformers_llama import their_llama
from trainstack import RunSpec, estimate_memory
from trainstack.planning.memory.footprint import GIB
from trainstack_trainer.learner import Learner
from trainstack_trainer.options import LlamaOptions, parse_options
from trainstack_trainer.ranks import Ranks, join_ranks
from trainstack_trainer.workloads import Setting, create_workload

_ROUNDS, _STEPS = 7, 5
_COMMON = {"workload": "llama", "dtype": "bfloat16", "sequence_length": 2048, "steps": 1000, "lr": 1e-4}
SPEED_CASES: list[dict[str, Any]] = [
    {"model": "160m", "micro_batch": 8},
    {"model": "1b", "micro_batch": 4},
    {"model": "160m", "micro_batch": 8, "compile": True},
    {"model": "1b", "micro_batch": 4, "compile": True},
]
MEMORY_CASES: list[dict[str, Any]] = [
    {"model": size, "micro_batch": micro_batch, **keys}
    for size, micro_batch in [("160m", 2), ("160m", 16), ("410m", 8), ("1b", 1), ("1b", 4)]
    for keys in [{}, {"dtype": "float32"}, {"recompute": True}, {"accumulation": 2}, {"parallel": {"zero": 3}}]
] + [{"model": "3b", "micro_batch": 2, "recompute": True}]


def _run(keys: dict[str, Any]) -> RunSpec:
    return RunSpec.model_validate({"trainer": _COMMON | keys, "gpus": 1})


def _options(keys: dict[str, Any]) -> LlamaOptions:
    trainer = _run(keys).trainer
    assert trainer
    options = parse_options(json.dumps(trainer.options()))
    assert isinstance(options, LlamaOptions)
    return options


def _our_step(options: LlamaOptions, ranks: Ranks, cache: Path) -> Callable[[], object]:
    learner, steps = Learner(create_workload(options, Setting(1, cache)), ranks), itertools.count(1)
    return lambda: learner.step(next(steps))


def _their_step(options: LlamaOptions, device: torch.device) -> Callable[[], object]:
    with device:
        model = their_llama(options.model)
        tokens = torch.randint(256, (options.micro_batch, options.sequence_length))
    if options.compile:
        for layer in model.model.layers:
            layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, betas=(0.9, 0.95), fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip_grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _round(step: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for _ in range(_STEPS):
            step()
        torch.cuda.synchronize()

    return run


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def speed(ranks: Ranks, cache: Path) -> None:
    for keys in SPEED_CASES:
        _free_memory()
        torch.compiler.reset()
        options = _options(keys)
        steps = {"ours": _our_step(options, ranks, cache), "theirs": _their_step(options, ranks.device)}
        seconds = medians({name: _round(step) for name, step in steps.items()}, _ROUNDS)
        ours, theirs = (options.micro_batch * options.sequence_length * _STEPS / each for each in seconds.values())
        print(f"{keys}: {ours:,.0f} tokens/s; theirs: {theirs:,.0f}; {ours / theirs:.2f}x as fast")
        del steps


def memory(ranks: Ranks, cache: Path) -> None:
    """The peak is what PyTorch's allocator reserves, as in the measurements to which the estimate was fitted."""
    errors = []
    for keys in MEMORY_CASES:
        _free_memory()
        _round(_our_step(_options(keys), ranks, cache))()
        used, reserved = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
        estimate = estimate_memory(_run(keys))
        verdict = "in the range" if estimate.low_gib <= reserved <= estimate.high_gib else "OUTSIDE the range"
        errors.append(error := estimate.expected_gib / reserved - 1)
        print(f"{keys}: {reserved:.1f} GiB reserved, {used:.1f} used; estimate {estimate}: {error:+.1%}, {verdict}")
    print(f"The median error is {statistics.median(map(abs, errors)):.1%}.")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and PyTorch sees none.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    parts = {"memory": memory, "speed": speed}
    with join_ranks(torch.device("cuda", 0), timeout_seconds=60) as ranks, tempfile.TemporaryDirectory() as cache:
        for name in sys.argv[1:] or parts:
            parts[name](ranks, Path(cache))


if __name__ == "__main__":
    main()
