"""Where a run's metrics come from, and which of them picks a sweep's best point."""

from pydantic import Field

from trainstack.spec.base import Model
from trainstack.spec.values import Name, Names


class Metrics(Model):
    patterns: Names = Field((), description="Regular expressions for lines of the log. Their named groups are metrics.")
    minimize: Name | None = Field(None, description="The metric whose lowest value makes a sweep's best point.")
    maximize: Name | None = Field(None, description="Instead of `minimize`: the highest value is the best.")
