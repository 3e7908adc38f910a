"""Reads the files that a run needs from the user's disk: its code, its function and its config files."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainstack.archives.snapshot import scan
from trainstack.common.config_file import read_config_file
from trainstack.common.errors import Location, Problem, TrainstackError, suggest
from trainstack.common.files import absolute
from trainstack.spec.nanotron import DEFAULT_SCRIPT
from trainstack.spec.run import RunSpec
from trainstack_trainer.node.code import tree_digest


@dataclass(frozen=True)
class Code:
    """A snapshot of a folder."""

    folder: str
    label: str
    """The folder's path relative to the project, which is the same in every checkout."""
    digest: str
    files: dict[str, str]
    size: int


@dataclass(frozen=True)
class RunFiles:
    """What was read from the user's disk for one run."""

    code: Code | None = None
    script: str | None = None
    """The path of the script, or of the function's file, as the node sees it."""
    function_source: str | None = None
    nanotron_config: dict[str, Any] | None = None
    accelerate_config: dict[str, Any] | None = None
    """The content of the files that `nanotron.config` and `accelerate.config_file` name."""
    error: str | None = None
    """Why a frozen run's files could not be read. It matters only if the run has not been submitted yet."""


class RunFileReader:
    """Reads runs' files. It reads each folder and config file once, however many runs share it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._snapshots: dict[Path, Code] = {}
        self._configs: dict[tuple[str, str | None], dict[str, Any]] = {}
        self._code: dict[tuple[object, ...], tuple[RunFiles, list[Problem]]] = {}

    def read(self, spec: RunSpec) -> tuple[RunFiles, list[Problem]]:
        run_files, problems = self._shared_code(spec)
        files = {
            ("nanotron", "config"): spec.nanotron.config if spec.nanotron else None,
            ("accelerate", "config_file"): spec.accelerate.config_file,
        }
        read = {}
        for place, written in files.items():
            try:
                read[place[0]] = self._config(written, spec) if written else None
            except (TrainstackError, OSError) as error:
                problems.append(Problem(place, str(error), written))
        return replace(
            run_files, nanotron_config=read.get("nanotron"), accelerate_config=read.get("accelerate")
        ), problems

    def _shared_code(self, spec: RunSpec) -> tuple[RunFiles, list[Problem]]:
        if callable(spec.function):  # The values that it takes along may differ from one run to the next.
            return self._read_code(spec)
        key = spec.entry, spec.code, spec.workdir, spec.script, spec.function, spec.nanotron and spec.nanotron.script
        if key not in self._code:
            self._code[key] = self._read_code(spec)
        run_files, problems = self._code[key]
        return run_files, list(problems)

    def _read_code(self, spec: RunSpec) -> tuple[RunFiles, list[Problem]]:
        code, script, source = None, spec.nanotron.script if spec.nanotron else spec.script or spec.function_file, None
        place: Location = ("code",)
        value: Any = spec.code
        try:
            if spec.code:
                code = self._snapshot(self._existing(spec.code, "folder"))
            place, value = ("nanotron", "script") if spec.nanotron else (spec.entry,), script
            if script and code:
                script = self._inside(script, code)
            elif script and not self._is_on_node(script, spec):
                path = self._existing(script, "file")
                code, script = self._snapshot(path), path.name
            place, value = ("function",), getattr(spec.function, "__name__", spec.function)
            if callable(spec.function):
                from trainstack.archives.function import function_source

                source = function_source(spec.function)
        except (TrainstackError, OSError) as error:
            return RunFiles(), [Problem(place, str(error), value)]
        return RunFiles(code, script, source), []

    def _is_on_node(self, script: str, spec: RunSpec) -> bool:
        """Whether the script is expected on the nodes, and so not shipped.

        That includes nanotron's default script if the project does not have it, since `setup` may fetch it.
        """
        unfound = spec.nanotron and script == DEFAULT_SCRIPT and not (self._root / script).is_file()
        return bool(spec.workdir or os.path.isabs(script) or unfound)

    def _config(self, written: str, spec: RunSpec) -> dict[str, Any]:
        """Reads a config file. Like a script's, its path may be relative to `code` or to the project."""
        if (key := (written, spec.code)) not in self._configs:
            in_code = absolute(written, absolute(spec.code or ".", self._root))
            self._configs[key] = read_config_file(in_code if in_code.is_file() else self._existing(written, "file"))
        return self._configs[key]

    def _existing(self, written: str, noun: str) -> Path:
        path = absolute(written, self._root)
        if not (path.is_dir() if noun == "folder" else path.is_file()):
            raise TrainstackError(f"there is no {noun} {path}. Paths are taken from the folder of Pulumi.yaml.")
        return path

    def _snapshot(self, path: Path) -> Code:
        if path not in self._snapshots:
            if path.is_dir():
                from trainstack.archives.listing import list_files

                folder, (files, size) = path, scan(path, list_files(path, self._root))
            else:
                folder, (files, size) = path.parent, scan(path.parent, [path])
            if not files:
                raise TrainstackError(f"{path} has no files but ignored ones. See .gitignore and .trainstackignore.")
            label = os.path.relpath(path, self._root)
            self._snapshots[path] = Code(str(folder), label, tree_digest(files), files, size)
        return self._snapshots[path]

    def _inside(self, script: str, code: Code) -> str:
        """The script's path inside the snapshot. The user's path may be relative to `code` or to the project."""
        paths = [absolute(script, base) for base in (Path(code.folder), self._root)]
        for name in (os.path.relpath(path, code.folder) for path in paths):
            if name in code.files:
                return name
        if paths[0].is_relative_to(code.folder) and paths[0].is_file():
            raise TrainstackError(f"it is ignored, and so not shipped. Add `!{script}` to .trainstackignore.")
        if os.path.isabs(script):
            return script
        scripts = [name for name in code.files if name.endswith(".py")]
        raise TrainstackError(f"{code.label} has no such file. {suggest(script, scripts, 'Python files')}")
