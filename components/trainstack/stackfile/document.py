"""Reads a stack file from disk with the result that Pulumi gives the program.

Pulumi's YAML is 1.2 for text and booleans (`12:00:00` and `yes` are text, `1e-4` is a number), and PyYAML's is 1.1.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml

from trainstack.errors import Location, Problem, TrainstackError, holds_secret
from trainstack.files import require_project_file
from trainstack.spec.base import snake_case

SECTIONS = ("target", "queues", "storage", "defaults", "runs")
_NUMBER = r"[-+]?(0[xX][0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+|(\.\d[\d_]*|\d[\d_]*(\.[\d_]*)?)([eE][-+]?\d+)?)$"
_TEXT_KEYS = {"args", "command", "env", "python", "image", "packages"}


@dataclass(frozen=True)
class _Number:
    written: str

    @property
    def value(self) -> int | float:
        digits = self.written.replace("_", "")
        if re.fullmatch(r"[-+]?0[0-7]+", digits):
            return int(digits, 8)
        try:
            return int(digits, 0)
        except ValueError:
            number = float(digits)
        return int(number) if number.is_integer() and abs(number) < 1e21 else number


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(true|True|TRUE|false|False|FALSE)$"), [*"tTfF"])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"<<$"), ["<"])
_Loader.add_implicit_resolver("!number", re.compile(_NUMBER), [*"-+.0123456789"])
_Loader.add_constructor("!number", lambda _, node: _Number(node.value))


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            document = yaml.load(stream, _Loader) or {}
    except (yaml.YAMLError, OSError) as error:
        raise TrainstackError(f"{path} cannot be read: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("config") or {}, dict):
        raise TrainstackError(f"{path} must hold keys with values, and so must its `config`.")
    return document


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    settings: Mapping[str, Any]

    @classmethod
    def find(cls, start: Path) -> Self:
        path = require_project_file(start)
        settings = _plain(_load(path))
        return cls(path.parent, str(settings.get("name")), settings)

    def stack_file(self, stack: str) -> Path:
        folder = self.root / self.settings.get("stackConfigDir", "")
        return Path(folder / f"Pulumi.{stack.rpartition('/')[2]}.yaml")

    def read(self, stack: str) -> tuple[dict[str, Any], list[Problem]]:
        """The project's own keys of `config`, and what only the file's own text can show to be wrong."""
        written = _load(self.stack_file(stack)).get("config") or {}
        own = {str(key).removeprefix(f"{self.name}:"): value for key, value in written.items()}
        own = {key: value for key, value in own.items() if ":" not in key}
        return _plain(own), list(_pitfalls(own, ()))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return "[secret]" if _is_secure(value) else {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, _Number) else value


def _is_secure(value: Any) -> bool:
    return isinstance(value, dict) and set(value) == {"secure"} and isinstance(value["secure"], str)


def _pitfalls(value: Any, path: Location) -> Iterator[Problem]:
    key = snake_case(path[2] if path[:1] == ("runs",) and len(path) > 2 else path[1] if len(path) > 1 else "")
    takes_secret = key == "secrets" or (path[:1] == ("target",) and holds_secret(path))
    if _is_secure(value):
        if path[0] in SECTIONS and not takes_secret:
            yield Problem(path, "a secret here would be shown and stored in the clear. Move it to `secrets`.")
    elif isinstance(value, dict | list):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _pitfalls(item, (*path, place if isinstance(value, list) else str(_plain(place))))
    elif takes_secret and value is not None:
        message = "this secret stands in the file in the clear. Set it with `pulumi config set --secret --path`."
        yield Problem(path, message, warning=True)
    elif key in _TEXT_KEYS and isinstance(value, _Number) and _changes_meaning(value):
        message = f"Pulumi reads {value.written} as the number {value.value}. To pass it as typed, put it in quotes."
        yield Problem(path, message, warning=True)


def _changes_meaning(number: _Number) -> bool:
    """As text, 1e-4 and 0.0001 mean the same to a program that wants a number. 3.10 and 007 may not be numbers."""
    return str(number.value) != number.written and not re.fullmatch(r"-?[\d.]+[eE][-+]?\d+|-?0?\.\d+", number.written)
