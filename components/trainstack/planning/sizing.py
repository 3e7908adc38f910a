"""One view of either kind of Llama run."""

from trainstack.archives.run_files import RunFiles
from trainstack.planning.llama import LlamaRun, Method, Shape
from trainstack.planning.nanotron.config import nanotron_config
from trainstack.planning.nanotron.reading import read_run
from trainstack.spec.run import RunSpec
from trainstack.spec.trainer import Llama


def llama_run(spec: RunSpec, run_files: RunFiles | None = None) -> LlamaRun | None:
    """None for any other entry, and for a nanotron config that is unread or malformed, which planning reports."""
    if isinstance(trainer := spec.trainer, Llama):
        sizes = trainer.sequence_length, trainer.micro_batch, trainer.accumulation, trainer.steps
        parallel = trainer.parallel.model_copy(update={"dp": spec.world_size // trainer.parallel.tp})
        method = Method(built_in=True, value_bytes=4 if trainer.dtype == "float32" else 2)
        return LlamaRun(Shape(**trainer.model.shape()), *sizes, parallel, trainer.recompute, method)
    config = nanotron_config(spec, run_files or RunFiles())
    return read_run(config)[0] if config else None
