"""Shows problems through Pulumi."""

from collections.abc import Sequence

import pulumi

from trainstack.common.errors import Problem, SpecError, raise_errors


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
