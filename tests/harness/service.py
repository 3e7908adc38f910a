"""Drives a real scheduler through `RunService`, as the provider does."""

from trainstack import targets
from trainstack.runs.model import RecordedJob
from trainstack.runs.service import RunService

SERVICE = RunService(targets.connect, lambda level, message: None)


def apply(definition, recorded=None):
    """Creates or updates a run, and returns it as Pulumi's state would have it."""
    outputs = SERVICE.apply(recorded, definition)
    return RecordedJob(definition, outputs.handle, outputs.status, outputs.claim)
