"""`${{ name }}`, the only substitution in a run's text."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from trainstack.errors import suggest

T = TypeVar("T")

PLACEHOLDER = re.compile(r"\$\{\{(\s*'\$\{\{'\s*|.*?)\}\}", re.DOTALL)
ESCAPE = "'${{'"
NODE_NAMES = ("output", "node_rank", "num_nodes", "processes_per_node", "master_addr", "master_port")


def names(value: Any) -> list[str]:
    """The names in every string inside `value`."""
    if isinstance(value, str):
        return [name for found in PLACEHOLDER.finditer(value) if (name := found[1].strip()) != ESCAPE]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [name for item in items for name in names(item)]


def check(value: T) -> T:
    """Refuses unknown names. Whether a storage of that name is mounted is the run's to check."""
    for name in names(value):
        if name not in NODE_NAMES and not name.startswith("storage."):
            hint = suggest(name, [*NODE_NAMES, "storage.NAME"], "names")
            raise ValueError(f"`{name}` cannot be substituted. {hint} For the text itself write ${{{{ {ESCAPE} }}}}.")
    return value


def escape(value: Any) -> Any:
    """Makes every string inside `value` arrive as it is."""
    if isinstance(value, Mapping):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    return value.replace("${{", "${{ " + ESCAPE + " }}") if isinstance(value, str) else value


def substitute(value: Any, known: Mapping[str, str]) -> Any:
    """Fills in the names that are known when planning, in every string inside `value`. The node fills in the rest."""

    def fill(found: re.Match[str]) -> str:
        name = found[1].strip()
        return escape(known[name]) if name in known else found[0]

    if isinstance(value, Mapping):
        return {key: substitute(item, known) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [substitute(item, known) for item in value]
    return PLACEHOLDER.sub(fill, value) if isinstance(value, str) else value
