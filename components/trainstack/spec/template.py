"""`${{ name }}`, the only substitution in a run's text."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from trainstack.common.errors import suggest

T = TypeVar("T")
Known = Mapping[str, str | list[str]]

PLACEHOLDER = re.compile(r"\$\{\{(\s*'\$\{\{'\s*|(?:(?!\$\{\{).)*?)\}\}", re.DOTALL)
ESCAPE = "'${{'"
RUN_OUTPUT = re.compile(r"runs\.(.+)\.output", re.DOTALL)
NODE_NAMES = ("output", "node_rank", "num_nodes", "processes_per_node", "master_addr", "master_port")


def names(value: Any) -> list[str]:
    """The names in every string inside `value`."""
    if isinstance(value, str):
        return [name for found in PLACEHOLDER.finditer(value) if (name := found[1].strip()) != ESCAPE]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [name for item in items for name in names(item)]


def check(value: T) -> T:
    """Refuses unknown names. Whether a storage or a run of that name can be used is the run's to check."""
    for name in names(value):
        if name not in NODE_NAMES and not name.startswith("storage.") and not RUN_OUTPUT.fullmatch(name):
            hint = suggest(name, [*NODE_NAMES, "storage.NAME", "runs.NAME.output"], "names")
            raise ValueError(f"`{name}` cannot be substituted. {hint} For the text itself write ${{{{ {ESCAPE} }}}}.")
    return value


def escape(value: Any) -> Any:
    """Makes every string inside `value` arrive as it is."""
    if isinstance(value, Mapping):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    return value.replace("${{", "${{ " + ESCAPE + " }}") if isinstance(value, str) else value


def substitute(value: Any, known: Known) -> Any:
    """Fills in the names that are known when planning, in every string inside `value`. The node fills in the rest.

    A list that stands alone stays one, and inside a list becomes items of it. In longer text it is joined with colons.
    """

    def fill(found: re.Match[str]) -> str:
        given = known.get(found[1].strip())
        return found[0] if given is None else escape(given if isinstance(given, str) else ":".join(given))

    if isinstance(value, Mapping):
        return {key: substitute(item, known) for key, item in value.items()}
    if isinstance(value, list | tuple):
        done = [(item, substitute(item, known)) for item in value]
        return [each for item, new in done for each in (new if type(item) is str and type(new) is list else [new])]
    if not isinstance(value, str) or "${{" not in value:
        return value
    whole = PLACEHOLDER.fullmatch(value)
    several = whole and known.get(whole[1].strip())
    return escape(several) if isinstance(several, list) else PLACEHOLDER.sub(fill, value)
