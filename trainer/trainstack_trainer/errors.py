"""Failures that the user can mend."""

import importlib
import sys
from typing import Any


class TrainerError(Exception):
    """An error that is shown as one line without a traceback, so its message must say what is wrong and what to do."""


def require(package: str, key: str) -> Any:
    """Import a package that only the option ``key`` needs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise TrainerError(
            f"the option {key} needs the package {package}, which {sys.executable} cannot import ({error}); "
            "install it there, or add it to the run's packages"
        ) from None
