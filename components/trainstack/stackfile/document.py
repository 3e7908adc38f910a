"""Reads a stack file from disk with the result that Pulumi gives the program."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainstack.code.yaml_file import YamlFile, read_yaml
from trainstack.errors import Problem, TrainstackError
from trainstack.files import require_project_file
from trainstack.stackfile.pitfalls import pitfalls
from trainstack.stackfile.scalars import key_text, plain, read_scalar

SECTIONS = ("target", "queues", "storage", "defaults", "runs")


def _load(path: Path) -> YamlFile:
    try:
        file = read_yaml(path, read_scalar)
    except (TrainstackError, OSError) as error:
        raise TrainstackError(f"{path} cannot be read: {error}") from None
    file.content = _mapping(file.content, path)
    file.content["config"] = _mapping(file.content.get("config"), path)
    return file


def _mapping(value: Any, path: Path) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if plain(value):
        raise TrainstackError(f"{path} must hold keys with values, and so must its `config`.")
    return {}


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    settings: Mapping[str, Any]
    suffix: str = ".yaml"
    """Stack files have that of the project's file."""

    @classmethod
    def find(cls, start: Path) -> Self:
        path = require_project_file(start)
        content = _load(path).content
        return cls(path.parent, str(content.get("name")), plain(content), path.suffix)

    def stack_file(self, stack: str) -> Path:
        folder = self.root / (self.settings.get("stackConfigDir") or "")
        return Path(folder / f"Pulumi.{stack.rpartition('/')[2]}{self.suffix}")

    def read(self, stack: str) -> tuple[dict[str, Any], list[Problem]]:
        """The project's own keys of `config`, and what only the file's own text can show to be wrong."""
        file = _load(self.stack_file(stack))
        own = self._own(file.content["config"])
        problems = [*(Problem((), oddity) for oddity in file.oddities), *self._strays(file, own)]
        problems += [problem for key in SECTIONS if key in own for problem in pitfalls(own[key], (key,))]
        return self._inherited() | {key: _decoded(plain(value)) for key, value in own.items()}, problems

    def _own(self, config: Mapping[Any, Any]) -> dict[str, Any]:
        named = {key_text(key).removeprefix(f"{self.name}:"): value for key, value in config.items()}
        return {key: value for key, value in named.items() if ":" not in key}

    def _inherited(self) -> dict[str, Any]:
        """The sections that the project's file gives to every stack."""
        declared = {key: value for key, value in self._own(self.settings.get("config", {})).items() if key in SECTIONS}
        return {
            key: _decoded(value.get("value", value.get("default")) if isinstance(value, dict) else value)
            for key, value in declared.items()
        }

    def _strays(self, file: YamlFile, own: Mapping[str, Any]) -> Iterator[Problem]:
        """Sections that Pulumi would pass over without a word."""
        config = file.content["config"]
        for key in SECTIONS:
            outside = file.content.get(key)
            if outside and not any(outside is anchored for anchored in file.anchors.values()):
                yield Problem((key,), "this is not under `config`, so it has no effect. Indent it.")
            if key in config and f"{self.name}:{key}" in config:
                yield Problem((key,), f"`{self.name}:{key}` is the same key, and Pulumi drops one. Join the two.")
            for written in map(key_text, config) if key not in own else ():
                if written.endswith(f":{key}") and isinstance(config[written], dict):
                    message = f"this project is `{self.name}`, so this has no effect on it. Write `{key}`."
                    yield Problem((written,), message, warning=True)


def _decoded(value: Any) -> Any:
    """Pulumi hands each key over as text, so JSON that `pulumi config set` was given counts as what it says."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value
