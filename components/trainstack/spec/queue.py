"""A queue: a share of the capacity."""

from collections.abc import Iterator

from pydantic import Field

from trainstack.spec.base import Conflict, Model
from trainstack.spec.values import Count, Cpus, Name, Size


class QueueSpec(Model):
    """What the runs in a queue may hold at once. The others wait."""

    gpus: Count = Field(0, description="GPUs.")
    gpu_type: Name | None = Field(None, description="The type of those GPUs, such as H100.")
    cpus: Cpus | None = Field(None, description="CPUs. Default: no limit.")
    memory: Size | None = Field(None, description="Memory. Default: no limit.")
    existing: Name | None = Field(None, description="The scheduler's name for a queue that is used but never changed.")

    def conflicts(self) -> Iterator[Conflict]:
        if self.existing:
            for key in sorted(self.model_fields_set - {"existing"}):
                yield Conflict((key, "existing"), "an existing queue is never changed. Remove this, or `existing`.")
