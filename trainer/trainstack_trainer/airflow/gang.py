"""Gang scheduling for Airflow: makes a run's nodes start and end together.

Each try of node 0 posts an offer, which holds its address and a new token. The other nodes accept by posting that
token. Once all have, node 0 posts `go`. An offer that has `go` or an error is never accepted, so no node connects to
the address of an earlier try.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from .board import Entry, XComs

_POLL_SECONDS = 0.5
_LINGER_SECONDS = 10
_AWAY_SECONDS = 30  # The sensor's poke interval: how long a node that has freed its slot stays away.
_FINAL_STATES = ("failed", "upstream_failed", "skipped", "removed")


class TryFailed(Exception):
    """This try is over. `final` forbids a retry. `follows_peer` says that the only cause is another node's failure."""

    def __init__(self, reason: str, final: bool = False, *, follows_peer: bool = False) -> None:
        super().__init__(reason)
        self.final = final
        self.follows_peer = follows_peer


class Gang:
    def __init__(self, xcoms: XComs, rank: int, timeout_seconds: float) -> None:
        self._xcoms, self._rank, self._timeout = xcoms, rank, timeout_seconds
        self._watched = range(1, xcoms.nodes) if rank == 0 else range(1)
        self._token = ""

    def lead(self, **offer: Any) -> Entry:
        """On node 0: post an offer, and wait until every other node has accepted it."""
        self._token = os.urandom(8).hex()
        self._xcoms.post(token=self._token, **offer)
        missing = list(self._watched)
        for _ in self._polls(self._timeout + _AWAY_SECONDS):
            missing = [node for node in self._watched if self._xcoms.read(node).get("token") != self._token]
            if not missing:
                self._xcoms.post(go=True)
                return offer
        late = ", ".join(map(str, missing))
        raise TryFailed(f"node {late} did not start within {self._timeout:g} s: no worker had a free slot and its GPUs")

    def can_join(self) -> bool:
        """Whether node 0 has an open offer. It may wait days for its pool, so on False the caller frees its slot."""
        for look, states in enumerate(self._polls(_LINGER_SECONDS)):
            if states[0] == "running" and _is_open(self._xcoms.read(0)):
                return True
            if look and states[0] not in ("queued", "running", "up_for_retry"):
                break
        return False

    def has_completed(self) -> bool:
        """Whether the whole run has completed, in which case a task that is tried again has nothing to do."""
        return "success" in self._xcoms.states()

    def join(self) -> Entry | None:
        """On the other nodes: accept node 0's offer and wait for `go`. Returns the offer, or None if node 0 gave up."""
        for states in self._polls(self._timeout + _AWAY_SECONDS + _LINGER_SECONDS):
            offer = self._xcoms.read(0)
            if _is_open(offer):
                self._token = offer["token"]
                self._xcoms.post(token=self._token)
            elif offer.get("token") == self._token and "error" not in offer:
                return offer
            elif offer or states[0] != "running":
                return None
        raise TryFailed(f"node 0 did not start the run within {self._timeout:g} s")

    def check(self, **changes: Any) -> bool:
        """Post the changes, and return whether the watched nodes have completed. Raises if one has dropped out.

        Node 0 watches all the others, and they watch node 0.
        """
        try:
            self._xcoms.post(**changes)
            return all(entry.get("completed") for entry in self._check())
        except TryFailed:
            raise
        except Exception as error:  # Airflow ends the task by itself if its server stays away.
            logging.getLogger(__name__).warning("Airflow did not answer: %s", error)
            return False

    def _check(self) -> list[Entry]:
        states = self._xcoms.states()
        entries = [self._xcoms.read(node) for node in self._watched]
        if "success" in states or (self._rank and entries[0].get("completed")):
            return [{"completed": True}]
        self._raise_if_stopped(states)
        for node, entry in zip(self._watched, entries):
            if entry.get("token") != self._token or "error" in entry:
                raise TryFailed(f"node {node} has stopped", entry.get("final", False), follows_peer=True)
        for node, state in enumerate(states):
            if state != "running":
                raise TryFailed(f"the task of node {node} is {state}")
        return entries

    def finish(self) -> None:
        """Wait until every node has completed. A task that succeeded sooner could not be retried with the rest."""
        while not self.check(**({"completed": True} if self._rank else {})):
            time.sleep(2 * _POLL_SECONDS)
        self._xcoms.post(completed=True)

    def _polls(self, seconds: float) -> Iterator[list[str | None]]:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            states = self._xcoms.states()
            self._raise_if_stopped(states)
            yield states
            time.sleep(_POLL_SECONDS)

    def _raise_if_stopped(self, states: list[str | None]) -> None:
        if self._xcoms.stop_requested():
            raise TryFailed("trainstack has stopped the run", final=True)
        for node, state in enumerate(states):
            if state in _FINAL_STATES:
                raise TryFailed(f"the task of node {node} is {state}", final=True, follows_peer=state == "failed")


def _is_open(offer: Entry) -> bool:
    return "token" in offer and not {"go", "error"} & offer.keys()
