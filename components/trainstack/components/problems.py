"""Shows the problems in a program's arguments through Pulumi."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pulumi

from trainstack.common.errors import Location, Problem, SpecError, raise_errors
from trainstack.spec.base import Model
from trainstack.spec.parsing import parse

T = TypeVar("T")
M = TypeVar("M", bound=Model)


class ProgramError(SpecError, pulumi.RunError):
    """Pulumi prints a RunError's message without a traceback."""


def report(problems: Sequence[Problem], source: str = "The program") -> None:
    """Raises the errors, all in one. If there are none, logs the warnings."""
    try:
        raise_errors(problems)
    except SpecError as error:
        raise ProgramError(error.problems, source) from None
    for message in dict.fromkeys(map(str, problems)):
        pulumi.log.warn(message)


def reported(outcome: tuple[T | None, list[Problem]]) -> T:
    """The result of a step that also gives its problems, after those have been reported."""
    result, problems = outcome
    report(problems)
    assert result is not None
    return result


def validated(model: type[M], keys: Mapping[str, Any], path: Location) -> M:
    return reported(parse(model, keys, path))


def passphrase_problems(path: Location) -> list[Problem]:
    """Pulumi accepts an empty passphrase, under which anyone can read the state's secrets."""
    passphrase = os.environ.get("PULUMI_CONFIG_PASSPHRASE")
    if passphrase is None and os.path.isfile(file := os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE", "")):
        passphrase = Path(file).read_text(errors="replace").strip()
    if passphrase != "":
        return []
    fix = "Give the stack a real one with `pulumi stack change-secrets-provider passphrase`."
    return [Problem(path, f"Pulumi's passphrase is empty, so these would not be secret in the state. {fix}")]
