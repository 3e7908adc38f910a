"""The folder that `continue_from` copies: which of its files go along, and where each is in the new run's folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from . import records, stored_metrics
from .errors import Failure
from .manifest import Manifest
from .output_folder import CODE_FOLDER, OWN_FILES

COPY_IS_DUE = "continuing"
"""An empty file beside the records of a run with `continue_from`, from its first try on."""


class SourceFolder:
    def __init__(self, manifest: Manifest, new_code: Path | None) -> None:
        assert manifest.continue_from
        source = manifest.continue_from
        self.run, self.path, self._fingerprint = source["run"], Path(source["output"]).resolve(), source["fingerprint"]
        self._manifest, self._new_code = manifest, Path(new_code.name if new_code else "")
        self._records = records.read_records(str(self.path), self._fingerprint)
        self._checkpoints = self.path / "checkpoints" / self._fingerprint
        self._is_built_in = any(self._checkpoints.glob("step-*/manifest.json"))
        self._is_reused = bool(self._records and records.successors(str(self.path), self._records[0]))
        """Whether a later run has used the folder. Then only a built-in workload's checkpoints are still its own."""
        self._log_sizes = self._sizes_of_logs()
        if cause := self._why_unusable():
            raise Failure(f"cannot go on from run {self.run!r}: {cause}")
        folders = [each for each in self.path.iterdir() if CODE_FOLDER.fullmatch(each.name)]
        named = f"code-{source.get('code')}"
        self.code = max(folders, key=lambda each: (each.name == named, each.stat().st_mtime), default=None)
        """Its working folder. With a fixed `output`, other versions have left theirs too."""

    def _why_unusable(self) -> str | None:
        if not self._records:
            cause = "it has never started, or its folder is gone or is not mounted here"
            return f"this node finds no record of it in {self.path}: {cause}"
        if self._is_reused and not self._is_built_in:
            return f"a later run has used {self.path} since, so the files there are no longer its own"
        marker = records.continued_path(str(self.path), self._fingerprint)
        if marker.with_name(COPY_IS_DUE).exists() and not marker.exists():
            return "it ended before it had its own copy; name the run that it was to go on from"
        own = Path(self._manifest.output).resolve()
        if own.is_relative_to(self.path) or self.path.is_relative_to(own):
            return f"its folder {self.path} overlaps this run's; give this run another `output`"
        return None

    def files(self, keep_up: Callable[[], None]) -> Iterator[tuple[Path, Path, os.stat_result]]:
        """Each file, link and folder, with its path in the new folder."""
        for root in filter(None, [self._checkpoints] if self._is_reused else [self.path, self.code]):
            pending = [root]
            while pending:
                for path in pending.pop().iterdir():
                    keep_up()
                    status = path.lstat()
                    if self._goes_along(path, status.st_mode):
                        yield path, self._new_name(path), status
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(path)
        node = stored_metrics.find_metrics(str(self.path), self._fingerprint)[0]
        if node is not None:
            path = records.collected_path(str(self.path), self._fingerprint, node)
            new_node = node if node < self._manifest.nodes else 0
            yield path, records.collected_path("", self._manifest.fingerprint, new_node), path.stat()

    def _goes_along(self, path: Path, mode: int) -> bool:
        name = path.relative_to(self.path).as_posix()
        # The code and the collected metrics go along by other rules.
        if OWN_FILES.fullmatch(name) or CODE_FOLDER.fullmatch(name):
            return False
        if self._is_built_in and self._is_of_no_use(path.relative_to(self.path).parts):
            return False
        if stat.S_ISDIR(mode):
            # A virtual environment names its own folder in its scripts, so pip would install into the earlier run's.
            return path.name != "__pycache__" and not (path / "pyvenv.cfg").exists()
        return (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and path.name != ".git_archival.txt"

    def _is_of_no_use(self, parts: tuple[str, ...]) -> bool:
        """What a built-in workload does not go on from: its export, unsound checkpoints, and other versions' ones."""
        if parts[0] != "checkpoints":
            return parts == ("hf",)
        if len(parts) == 2:
            return parts[1] != self._fingerprint and (self.path / "records" / parts[1]).is_dir()
        return parts[1:2] == (self._fingerprint,) and parts[2].startswith(("incomplete", "damaged-"))

    def _new_name(self, path: Path) -> Path:
        if self.code and path.is_relative_to(self.code):
            return self._new_code / path.relative_to(self.code)
        name = path.relative_to(self.path)
        if name.parts[:2] == ("checkpoints", self._fingerprint):  # Those of a built-in workload.
            return Path("checkpoints", self._manifest.fingerprint, *name.parts[2:])
        return name

    def start_of(self, path: Path) -> int:
        """With a fixed `output`, the metrics file begins with the lines of other versions."""
        return self._records[0].metrics_offset if path == records.metrics_path(str(self.path)) else 0

    def new_target(self, link: Path, new_name: Path) -> str:
        """A link into the earlier folder is made to point at the copy, or the new run would write through it."""
        written = Path(os.path.normpath(link.parent / os.readlink(link)))
        for target in (Path(os.path.realpath(written.parent), written.name), Path(os.path.realpath(link))):
            if target.is_relative_to(self.path):
                return os.path.relpath(os.sep / self._new_name(target), os.sep / new_name.parent)
        return str(written)

    def link_working_files(self, draft: Path) -> None:
        """A run without code works in its output folder. New code is given links to what it has left there."""
        if self.code is None and self._new_code.name:
            names = [each.name for each in draft.iterdir() if each.name not in ("records", "logs", "metrics.jsonl")]
            (draft / self._new_code).mkdir()
            for name in names:
                (draft / self._new_code / name).symlink_to(Path("..", name))

    def check_unchanged(self) -> None:
        found = records.read_records(str(self.path), self._fingerprint)
        if found != self._records or self._sizes_of_logs() != self._log_sizes:
            raise Failure(f"run {self.run!r} was at work while its folder was copied; retry this run once it has ended")

    def _sizes_of_logs(self) -> dict[Path, int]:
        if self._is_reused:  # The logs are the later run's, which may be live.
            return {}
        return {path: path.stat().st_size for path in self.path.glob("logs/node-*.log")}
