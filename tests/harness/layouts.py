"""One small Llama run, in any layout."""

LLAMA = {"workload": "llama", "steps": 6, "sequence_length": 16, "accumulation": 2, "lr": 0.01, "clip_grad": 1e-4}
"""Adam undoes any scaling of gradients that are far above its epsilon, and would hide a wrong norm."""
_GLOBAL_BATCH = 8


def on(ranks, tp=1, zero=0, **keys):
    """The options that keep the global batch on so many ranks, and the ranks."""
    micro_batch = _GLOBAL_BATCH // (ranks // tp) // LLAMA["accumulation"]
    return {**LLAMA, "micro_batch": micro_batch, "parallel": {"tp": tp, "zero": zero}, **keys}, ranks
