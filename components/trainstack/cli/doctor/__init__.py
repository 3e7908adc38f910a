"""`doctor`: checks all that `pulumi up` depends on, and says how to mend what is wrong."""

import contextlib
import os
import re
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path

from trainstack.cli.doctor import backend, passphrase, tools
from trainstack.cli.doctor.stack import ProjectChecks
from trainstack.common.checks import Caution, Check
from trainstack.common.errors import TrainstackError, count
from trainstack.common.files import find_project_file

_SECRET_NAME = re.compile(r"(PASSPHRASE|PASSWORD|TOKEN|SECRET|KEY|KEY_ID|_AK|_SK)$")
_SHORTEST = 6  # Masking a shorter secret inside ordinary words would reveal it.


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"
    SKIPPED = "skipped"


def doctor(arguments: Namespace) -> None:
    if failed := run_checks(_checks(arguments.stack)):
        raise TrainstackError(f"{count(len(failed), 'check')} failed: {', '.join(failed)}.")


def run_checks(checks: Iterable[Check]) -> list[str]:
    """Runs the checks in order and prints each verdict at once. Returns the names of those that failed."""
    verdicts: dict[str, Verdict] = {}
    for check in checks:
        verdicts[check.name], message = _verdict(check, verdicts)
        head = f"{verdicts[check.name]:<8} {check.name:<12} "
        print(head + textwrap.indent(redacted(message), " " * len(head)).lstrip(), flush=True)
    return [name for name, verdict in verdicts.items() if verdict is Verdict.FAILED]


def _verdict(check: Check, earlier: dict[str, Verdict]) -> tuple[Verdict, str]:
    if missing := [name for name in check.needs if earlier.get(name) in (Verdict.FAILED, Verdict.SKIPPED)]:
        return Verdict.SKIPPED, f"It needs: {', '.join(missing)}."
    try:
        return Verdict.OK, check.probe()
    except Caution as caution:
        return Verdict.WARNING, str(caution)
    except TrainstackError as error:
        return Verdict.FAILED, str(error)
    except Exception as error:  # A crash in one check must not stop the others.
        return Verdict.FAILED, f"{type(error).__name__}: {error}. Mend what this names, or report it as a bug."


def _checks(stack: str | None) -> Iterator[Check]:
    yield Check("pulumi", tools.pulumi_cli)
    yield Check("python", tools.python)
    if find_project_file(Path.cwd()) or stack:
        yield from ProjectChecks(stack).checks()
    else:
        yield Check("backend", backend.without_project, needs=("pulumi",))
        yield Check("passphrase", passphrase.source)
        yield Check("project", _no_project)


def _no_project() -> str:
    raise Caution("There is none here, so no stack or scheduler is checked. Make one with `trainstack init DIR`.")


def redacted(text: str) -> str:
    """Masks secrets in a message. No check prints one itself, but another program's or a server's error can."""
    values = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    with contextlib.suppress(OSError):
        values.append(Path(os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE", "")).read_text(errors="replace").strip())
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, "[secret]") if len(value) >= _SHORTEST else text
    text = re.sub(r"://[^/\s]*@", "://[secret]@", text)
    return re.sub(r"(?i)([?&][\w-]*(password|token|secret|key|sig|credential)[\w-]*=)[^&\s\"]+", r"\1[secret]", text)
