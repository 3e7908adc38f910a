"""The limits file: finding its typos, and the limits that apply to one stack."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainstack.errors import Location, Problem, suggest
from trainstack.units import parse_duration
from trainstack_policy.rule import DURATION, Limits, Rule, Schema, keys


def problems(config: Mapping[str, Limits], rules: Sequence[Rule]) -> list[Problem]:
    """Pulumi checks the values' types against the schemas, but lets unknown rules and keys pass."""
    return list(_check(config, keys(**{rule.name: keys(**rule.schema()) for rule in rules}), ()))


def _check(value: Any, schema: Schema, path: Location) -> Iterator[Problem]:
    if schema is DURATION:
        try:
            parse_duration(str(value))
        except ValueError as error:
            yield Problem(path, str(error), value)
    elif isinstance(value, Mapping):
        known = schema.get("properties", {})
        for key, item in value.items():
            if inner := known.get(key) or schema.get("additionalProperties"):
                yield from _check(item, inner, (*path, key))
            else:
                noun = "key" if path else "rule"
                yield Problem((*path, key), f"unknown {noun}. {suggest(key, known, f'{noun}s')}")


def rules_on_the_command_line() -> list[str]:
    """The rules in the file that our engine was given, as far as Linux shows it.

    Pulumi refuses a misspelt rule before it configures the pack, but says only `invalid enforcement level ""`.
    """
    with contextlib.suppress(OSError, ValueError, TypeError):
        process = Path("/proc/self")
        for _ in range(3):  # A script or a language host may stand between us.
            process = Path("/proc", (process / "stat").read_text().rpartition(")")[2].split()[1])
            words = (process / "cmdline").read_bytes()
            if len(re.findall(rb"\0--policy-pack[=\0]", words)) == 1:
                (name,) = re.findall(rb"\0--policy-pack-config[=\0]([^\0]+)", words)
                return [
                    rule for rule in json.loads((process / "cwd" / os.fsdecode(name)).read_bytes()) if rule != "all"
                ]
    return []


def for_stack(limits: Limits, project: str, stack: str) -> Limits:
    """Each pattern that matches `STACK` or `PROJECT/STACK` overrides the rule's limits, the most exact one last."""
    patterns = limits.get("stacks", {})
    matching = [each for each in patterns if fnmatchcase(f"{project}/{stack}" if "/" in each else stack, each)]
    merged = {key: value for key, value in limits.items() if key != "stacks"}
    for pattern in sorted(matching, key=lambda each: (len(each.replace("*", "").replace("?", "")), each)):
        merged = _merge(merged, patterns[pattern])
    return merged


def _merge(base: Limits, over: Limits) -> dict[str, Any]:
    nested = {key: _merge(base[key], item) for key, item in over.items() if isinstance(item, Mapping) and key in base}
    return {**base, **over, **nested}
