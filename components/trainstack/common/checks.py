"""The checks of which `trainstack doctor` is made. None changes a stack or a scheduler."""

from collections.abc import Callable
from dataclasses import dataclass

from trainstack.common.errors import TrainstackError, missing_extra


class Caution(TrainstackError):
    """Something that `doctor` should mention, but that is no reason to fail."""


@dataclass(frozen=True)
class Check:
    name: str
    probe: Callable[[], str]
    """Says what it found, or raises a `TrainstackError` that says how to mend it."""
    needs: tuple[str, ...] = ()
    """Earlier checks without which this one could only repeat their failure."""


def libraries(what: str, extra: str, *distributions: str) -> str:
    """The versions of libraries that must be installed. They are not imported, which can take seconds."""
    from importlib import metadata  # It takes 2 MB, and each local job's supervisor imports this module.

    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in distributions)
    except metadata.PackageNotFoundError:
        raise missing_extra(what, extra) from None
