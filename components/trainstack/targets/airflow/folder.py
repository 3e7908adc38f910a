"""Our part of the DAGs folder. Airflow's processes may belong to another user, so everyone may read it."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.files import link_or_copy, replacing
from trainstack.common.records import Document

BUNDLES = (
    "If Airflow takes its DAGs from Git, it reads no file that is written there: "
    "add a local DAG bundle on a shared volume, and name that folder."
)
GIT_SYNC = (
    "`target.dags_folder` is a checkout of git-sync, so the next commit removes the DAGs of live runs. "
    "Add a local DAG bundle on a shared volume, and name that folder."
)


class Folder:
    def __init__(self, dags_folder: str) -> None:
        self._dags = Path(os.path.expanduser(dags_folder))
        self._own = self._dags / "trainstack"
        self._files = self._own / "_files"

    def require(self) -> None:
        if not (self._dags.is_dir() and os.access(self._own if self._own.exists() else self._dags, os.W_OK)):
            fix = f"Mount Airflow's DAGs folder there, or mend `target.dags_folder`. {BUNDLES}"
            raise Unreachable(f"{self._dags} is not a folder in which you can write. {fix}")

    def is_synced_from_git(self) -> bool:
        """Whether it lies in a checkout of git-sync, which keeps each commit in a folder of `.worktrees`."""
        return bool(re.search(r"/\.worktrees/[0-9a-f]{40,64}/", f"{self._dags.resolve()}/"))

    def snapshot(self, name: str) -> Path:
        return self._files / name

    def dag(self, dag_id: str) -> Path:
        return self._own / f"{dag_id}.py"

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[IO[bytes]]:
        """Writes a file that everyone may read, and makes our folders on the way."""
        self.require()
        for folder in dict.fromkeys((self._own, self._files, path.parent)):
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(self._dags.stat().st_mode & 0o7777 | 0o755)  # Whoever may add DAGs may add runs.
        if not (ignored := self._own / ".airflowignore").exists():
            ignored.write_text("_files\n")
            ignored.chmod(0o644)
        with replacing(path) as stream:
            os.fchmod(stream.fileno(), 0o644)
            yield stream

    @contextlib.contextmanager
    def publishing(self, dag_id: str, script: str, files: Mapping[str, bytes], snapshot: str) -> Iterator[None]:
        """Writes a DAG with its files. If the block raises, the DAG's file is put back as it was.

        The run gets its own link to the snapshot, which the stack may replace while the run waits.
        """
        for name, content in files.items():
            self._write(self._files / dag_id / name, content)
        if snapshot and not (own := self._files / dag_id / "code.tar.gz").exists():
            link_or_copy(self.snapshot(snapshot), own)
        dag = self.dag(dag_id)
        before = dag.read_bytes() if dag.exists() else None
        self._write(dag, script.encode())
        try:
            yield
        except TrainstackError:
            self._write(dag, before) if before else dag.unlink(missing_ok=True)
            raise

    def _write(self, path: Path, content: bytes) -> None:
        with self.writing(path) as stream:
            stream.write(content)

    def manifest(self, dag_id: str) -> Document:
        """The manifest that the DAG's tasks read. It is empty if the file is gone."""
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads((self._files / dag_id / "manifest.json").read_bytes()))
        return {}

    def restore_snapshot(self, dag_id: str, snapshot: str) -> None:
        """Brings back a snapshot that has been replaced, from the link that a run has kept."""
        own = self._files / dag_id / "code.tar.gz"
        if own.exists() and not self.snapshot(snapshot).exists():
            link_or_copy(own, self.snapshot(snapshot))

    def job_metadata(self) -> dict[str, str]:
        """What was written for each DAG's latest job, by the DAG's id. Some of those were never triggered."""
        self.require()
        found = {}
        for path in self._files.glob("*/marks.json"):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                found[path.parent.name] = path.read_text()
        return found

    def remove(self, dag_id: str) -> None:
        self.require()
        self.dag(dag_id).unlink(missing_ok=True)
        for compiled in self._own.glob(f"__pycache__/{dag_id}.*.pyc"):
            with contextlib.suppress(OSError):
                compiled.unlink()
        shutil.rmtree(self._files / dag_id, ignore_errors=True)
