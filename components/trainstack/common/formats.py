"""Versions of what trainstack stores. A later release reads every earlier version."""

from collections.abc import Mapping
from typing import Any

from trainstack.common.errors import TrainstackError

STATE_FORMAT = 1
"""Of our resources' inputs and outputs in Pulumi's state."""
SPOOL_FORMAT = 1
"""Of the local scheduler's files."""


def refuse_newer(stored: Mapping[str, Any], known: int, what: str) -> None:
    if stored.get("format", known) > known:
        versions = f"format {stored['format']}; this release reads up to {known}"
        raise TrainstackError(f"{what} was written by a newer trainstack ({versions}). Upgrade trainstack.")
