"""The `accelerate:` keys of a run."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from trainstack.spec.base import Model
from trainstack.spec.values import Name

# A YAML 1.1 reader turns `no` into false.
Precision = Annotated[
    Literal["no", "fp16", "bf16", "fp8"], BeforeValidator(lambda given: "no" if given is False else given)
]


class Accelerate(Model):
    config_file: Name | None = Field(
        None, description="A file from `accelerate config`, read at preview. The run's ranks replace those in it."
    )
    mixed_precision: Precision | None = Field(
        None, description="`no`, `fp16`, `bf16` or `fp8`. Default: that of `config_file`, else `no`."
    )
