"""The journal, in folders."""

import json
from dataclasses import replace

import pytest

from tests.lifecycle.program import SECRET, Program
from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.planning.connection import Connection
from trainstack.runs.journal import FolderStore, Journal, JournalStore, store_on_this_machine
from trainstack.runs.status import State, Status

FIRST, SECOND = (Program(code).definition("a") for code in (0, 1))


class FailingStore(JournalStore):
    def __init__(self, error):
        self.error = error

    def read(self, name):
        raise self.error

    def write(self, name, key, text):
        raise self.error


def journal_in(store, warn=pytest.fail, place="here"):
    return Journal("stack", {"host": place}, [store], warn)


def record(journal, *definitions, claim="claim"):
    for definition in definitions:
        journal.record(definition, "id", claim, None)


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "journal")


def test_the_version_that_was_wanted_last_comes_last(store):
    record(journal := journal_in(store), FIRST, SECOND, FIRST)
    assert [each.definition.output for each in journal.entries()] == [SECOND.output, FIRST.output]
    assert journal_in(store, place="there").entries() == []


def test_only_the_resource_that_answers_for_a_version_closes_it(store):
    record(journal := journal_in(store), FIRST, claim="new")
    journal.close(FIRST, "id", "old", None, Status(State.FAILED), False)
    assert journal.end_of(FIRST) is None
    journal.close(FIRST, "id", "new", None, Status(State.FAILED), False)
    assert journal.end_of(FIRST) == Status(State.FAILED)


def test_no_secret_is_written(store):
    definition = replace(FIRST, connection=Connection({"kind": "memory", "kubeconfig": f"token:\n {SECRET}"}))
    record(journal := journal_in(store), definition)
    journal.close(definition, "id", "claim", None, Status(State.FAILED, f"exit 1\n{SECRET}", {"note": SECRET}), False)
    assert SECRET not in "".join(store.read(None))


def test_a_newer_format_is_refused(store):
    store.write("a", "key", json.dumps({"format": 2}))
    with pytest.raises(TrainstackError, match="newer trainstack"):
        journal_in(store).entries()


@pytest.mark.parametrize("content", [b"", b'{"format": 1', b"[]", b'{"format": 1}', b"\xff\xfe"])
def test_a_damaged_entry_hides_no_other(store, content):
    record(journal := journal_in(store), FIRST)
    (store.folder / "a" / "damaged.json").write_bytes(content)
    assert [each.definition.output for each in journal.entries()] == [FIRST.output]


@pytest.mark.parametrize("error", [TrainstackError("Forbidden."), PermissionError("Forbidden")])
def test_this_machine_takes_what_the_target_refuses(error):
    warnings = []
    record(journal := journal_in(FailingStore(error), warnings.append), FIRST)
    assert len(journal.entries()) == len(store_on_this_machine("stack").read("a")) == 1
    assert "on this machine" in warnings[0] and "Forbidden" in warnings[0]


def test_an_outage_is_not_taken_for_a_refusal():
    with pytest.raises(Unreachable):
        record(journal_in(FailingStore(Unreachable("Down."))), FIRST)
    assert store_on_this_machine("stack").read(None) == []
