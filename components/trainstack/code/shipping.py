"""Reads from the user's disk what a run takes along."""

import os
from pathlib import Path

from trainstack.code.snapshot import scan
from trainstack.errors import Problem, TrainstackError, suggest
from trainstack.files import absolute
from trainstack.planning.identity import Code, Shipment
from trainstack.spec.run import RunSpec
from trainstack_trainer.node.code import tree_digest


class Shipper:
    """Hashes each folder once, however many runs share it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._snapshots: dict[Path, Code] = {}

    def ship(self, spec: RunSpec) -> tuple[Shipment, list[Problem]]:
        code, script, source = None, spec.script, None
        key = "code"
        try:
            if spec.code:
                code = self._snapshot(self._existing(spec.code, "folder"))
            key = "script"
            if spec.script and code:
                script = self._inside(spec.script, code)
            elif spec.script and not spec.workdir and not os.path.isabs(spec.script):
                path = self._existing(spec.script, "file")
                code, script = self._snapshot(path), path.name
            key = "function"
            if callable(spec.function):
                from trainstack.code.function import function_source

                source = function_source(spec.function)
        except (TrainstackError, OSError) as error:
            value = getattr(spec, key)
            return Shipment(), [Problem((key,), str(error), getattr(value, "__name__", value))]
        return Shipment(code, script, source), []

    def _existing(self, written: str, noun: str) -> Path:
        path = absolute(written, self._root)
        if not (path.is_dir() if noun == "folder" else path.is_file()):
            raise TrainstackError(f"there is no {noun} {path}. Paths are taken from the folder of Pulumi.yaml.")
        return path

    def _snapshot(self, path: Path) -> Code:
        if path not in self._snapshots:
            if path.is_dir():
                from trainstack.code.listing import list_files

                folder, (files, size) = path, scan(path, list_files(path, self._root))
            else:
                folder, (files, size) = path.parent, scan(path.parent, [path])
            if not files:
                raise TrainstackError(f"{path} has no files but ignored ones. See .gitignore and .trainstackignore.")
            label = os.path.relpath(path, self._root)
            self._snapshots[path] = Code(str(folder), label, tree_digest(files), files, size)
        return self._snapshots[path]

    def _inside(self, script: str, code: Code) -> str:
        """The script's name in the snapshot. It may be written from `code`, or from the project."""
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
