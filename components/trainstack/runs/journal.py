"""A stack's journal: every run that it has had, with its definition and how it ended.

Pulumi's state is empty after `destroy`, scripts clear their folders, and a cluster's volume cannot be read from a
laptop. So the journal is kept outside all three, and `destroy` leaves it. Each version of a run has one entry, a JSON
document.
"""

import contextlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.files import home, replacing
from trainstack.common.names import digest
from trainstack.common.records import Record, refuse_newer, reveal
from trainstack.planning.connection import Connection
from trainstack.runs.model import InlineArchive, JobDefinition, Scheduling
from trainstack.runs.status import Status

JOURNAL_FORMAT = 1
_SCHEDULINGS_KEPT = 5


@dataclass(frozen=True)
class JournalEntry(Record):
    """One version of a run."""

    definition: JobDefinition
    """As it was last applied, without the connection's values or anything secret."""
    id: str
    """The id of its latest job."""
    place: str
    """A digest of which scheduler it went to. Stacks of one name on several schedulers may share a store."""
    sequence: int
    """Orders the versions of a run. The one that the stack wanted last has the highest."""
    claim: str
    created: float
    updated: float
    archive: str | None = None
    keeps_archive: bool = False
    """Whether its archive has to stay, if this is the run's last version."""
    schedulings: tuple[Scheduling, ...] = ()
    """The last few with which a job of it may have been submitted."""
    end: Status | None = None
    """How it stood when it left the stack, or None while it is there."""
    format: int = JOURNAL_FORMAT

    @property
    def key(self) -> str:
        return _key(self.definition, self.place)


def _key(definition: JobDefinition, place: str) -> str:
    return f"{definition.fingerprint[:12]}-{digest([place, definition.output])[:8]}"


class JournalStore(ABC):
    """A place that keeps one stack's entries as text, each under its run's name and a key."""

    @abstractmethod
    def read(self, name: str | None) -> Iterable[str]:
        """The entries of one run, or with None of every run."""

    @abstractmethod
    def write(self, name: str, key: str, text: str) -> None:
        """Adds or replaces an entry. A reader sees the old text or the new one, never a part."""


class FolderStore(JournalStore):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str | None) -> Iterable[str]:
        return [path.read_text(errors="replace") for path in self.folder.glob(f"{name or '*'}/*.json")]

    def write(self, name: str, key: str, text: str) -> None:
        with replacing(self.folder / name / f"{key}.json") as stream:
            stream.write(text.encode())


def store_on_this_machine(stack_id: str) -> FolderStore:
    return FolderStore(home() / "journal" / stack_id)


class Journal:
    """Reads every store, and writes to the first that takes the entry.

    This machine is the last resort, so that a user who may submit jobs but not write to the target's store can deploy.
    """

    def __init__(
        self, stack_id: str, place: Mapping[str, Any], stores: Sequence[JournalStore], warn: Callable[[str], None]
    ) -> None:
        self._place, self._warn = digest(place)[:8], warn
        self._last_resort = store_on_this_machine(stack_id)
        self._stores = [*stores, self._last_resort]

    def entries(self, name: str | None = None) -> list[JournalEntry]:
        """The versions of one run, or of every run, oldest first."""
        found: dict[tuple[str, str], JournalEntry] = {}
        for entry in sorted(self._read(name), key=lambda entry: entry.updated):
            if entry.place == self._place:
                found[entry.definition.name, entry.key] = entry
        return sorted(found.values(), key=lambda entry: (entry.sequence, entry.updated))

    def latest_entries(self) -> list[JournalEntry]:
        """The last version of each run."""
        return list({entry.definition.name: entry for entry in self.entries()}.values())

    def end_of(self, definition: JobDefinition) -> Status | None:
        """How this version stood when it left the stack, or None if it has not left."""
        key = _key(definition, self._place)
        return next((entry.end for entry in self.entries(definition.name) if entry.key == key), None)

    def record(
        self, definition: JobDefinition, job_id: str, claim: str, archive: str | None, keep_end: bool = False
    ) -> None:
        """Notes that the stack now wants this version. It is written before a job is submitted or changed."""
        entries = self.entries(definition.name)
        entry = self._entry(definition, entries, job_id, claim, archive)
        if not entries or entries[-1].key != entry.key:
            entry = replace(entry, sequence=1 + max((each.sequence for each in entries), default=0))
        self._write(replace(entry, claim=claim, keeps_archive=True, end=entry.end if keep_end else None))

    def close(
        self, definition: JobDefinition, job_id: str, claim: str, archive: str | None, end: Status, keeps_archive: bool
    ) -> None:
        """Notes that this version has left the stack, unless another resource has adopted it since."""
        entry = self._entry(definition, self.entries(definition.name), job_id, claim, archive)
        if entry.claim == claim:
            metrics = end.dump()["metrics"]
            end = Status(end.state, end.reason.partition("\n")[0], metrics)
            self._write(replace(entry, keeps_archive=keeps_archive, end=end))

    def _entry(
        self, definition: JobDefinition, entries: Sequence[JournalEntry], job_id: str, claim: str, archive: str | None
    ) -> JournalEntry:
        """The version's entry, brought up to date. A run that was deployed without a journal gets its first here."""
        now, stored = time.time(), _without_secrets(definition)
        entry = next((each for each in entries if each.key == _key(definition, self._place)), None)
        entry = entry or JournalEntry(stored, job_id, self._place, 0, claim, now, now)
        earlier = [each for each in entry.schedulings if each != definition.scheduling]
        schedulings = (*earlier, definition.scheduling)[-_SCHEDULINGS_KEPT:]
        return replace(entry, definition=stored, id=job_id, archive=archive, schedulings=schedulings, updated=now)

    def _read(self, name: str | None) -> Iterable[JournalEntry]:
        for store in self._stores:
            try:
                texts = list(store.read(name))
            except Unreachable:
                raise
            except (TrainstackError, OSError):  # Whoever may not read a store has written elsewhere.
                continue
            for text in texts:
                with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # Damaged from outside.
                    stored = json.loads(text)
                    refuse_newer(stored["format"], JOURNAL_FORMAT, "The stack's journal")
                    yield JournalEntry.load(stored)

    def _write(self, entry: JournalEntry) -> None:
        text, refusal = json.dumps(reveal(entry.dump()), indent=1), None
        for store in self._stores:
            try:
                store.write(entry.definition.name, entry.key, text)
            except Unreachable:
                raise
            except (TrainstackError, OSError) as error:
                refusal = refusal or str(error).rstrip(".")
                continue
            if refusal and store is self._last_resort:
                where = f"on this machine, in {self._last_resort.folder}"
                self._warn(f"The stack's journal is kept {where}, since the target does not take it. {refusal}.")
            return
        self._warn(f"The stack's journal cannot be written: {refusal}. After `destroy`, a frozen run may be forgotten.")


def _without_secrets(definition: JobDefinition) -> JobDefinition:
    """An archive that travels inside the job is kept only for a frozen run, which may need it again."""
    content = definition.inline_archive.content if definition.frozen and definition.inline_archive else None
    return replace(
        definition,
        connection=Connection({"kind": definition.connection.kind}),
        secrets=None if definition.secrets is None else dict.fromkeys(definition.secrets, ""),
        inline_archive=InlineArchive(content) if content else None,
        after=None,
        journal=None,
        blocker=None,
    )
