"""Which of trainstack's extras a local run needs, since it runs in trainstack's own environment."""

from trainstack.spec.run import RunSpec
from trainstack.spec.trainer import Llama


def needed_extras(spec: RunSpec) -> dict[str, list[str]]:
    """The packages that the run is sure to import, by the extra that has them. Empty if it brings its own."""
    if spec.python or spec.setup or spec.packages or "PYTHONPATH" in spec.env:
        return {}
    needed = {"torch": ["torch", "numpy"]} if spec.needs_torch else {}
    if trainer := spec.trainer:
        needed |= {tracker: [tracker] for tracker in ("tensorboard", "wandb") if getattr(trainer, tracker)}
    if isinstance(trainer, Llama):
        if trainer.tokenizer:
            needed["tokenizers"] = ["tokenizers"]
        if trainer.export:
            needed["hf"] = ["safetensors"]
        # A path may be one of our checkpoints, which needs no library.
        if trainer.init_from and trainer.init_from not in trainer.paths() and "${{" not in trainer.init_from:
            needed["hf"] = ["huggingface_hub", "safetensors"]
    return needed
