"""Generates the manual's tables of keys and the API's TypedDicts from the models. Run it with `make docs`."""

import json
import re
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import trainstack
from docs import typed_dicts
from trainstack.common.units import format_duration


def table(reference: str) -> str:
    """A Markdown table of a model's keys. `spec.trainer.Llama without Workload` leaves out those it only inherits."""
    reference, _, base = reference.partition(" without ")
    module, _, name = reference.rpartition(".")
    source = import_module(f"trainstack.{module}") if module else trainstack
    model, inherited = getattr(source, name), getattr(source, base).model_fields if base else {}
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in model.model_fields.items():
        if field.description and (key not in inherited or key in model.__annotations__):
            plain = isinstance(field.default, str | int | float)
            default = f"`{json.dumps(field.default).strip(chr(34))}`" if plain else ""
            if isinstance(field.default, timedelta):
                default = f"`{format_duration(field.default.total_seconds())}`"
            default = "Required" if field.is_required() else default
            rows.append(f"| `{key}` | {default} | {field.description.removesuffix('.')} |")
    return "\n".join(rows)


def filled(text: str) -> str:
    """The page with a current table between each `<!-- MODEL -->` and its `<!-- end -->`."""
    pattern = r"<!-- ([\w.]+(?: without \w+)?) -->\n.*?<!-- end -->"
    return re.sub(pattern, lambda found: f"<!-- {found[1]} -->\n{table(found[1])}\n<!-- end -->", text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(filled(page.read_text()))
    for path, source in typed_dicts.modules().items():
        path.write_text(source)
