"""How the nodes' launchers meet when no agent such as torchrun does that for them.

Only the master's port is sure to be reachable, and rank 0 needs it for PyTorch's store. So node 0 listens there until
every node has connected, and then stops listening. The connections stay open, so that the nodes can also end together.

Each message is one line:

    node FINGERPRINT N    node N to node 0, on arrival
    who                   a node whose time is up asks which nodes are missing
    missing N ...         the answer, which node 0 also sends to every node when its own time is up
    start                 every node has arrived

A node whose workers have ended closes its side of the connection.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from .children import Children
from .errors import Failure, Stopped
from .network import listen

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 5
_LONGEST_RETRY_SECONDS = 1.0
_MOST_NAMED = 16
_LONGEST_LINE_BYTES = 64 * 1024
_EXIT_BARRIER_SECONDS = 300  # As long as torchrun waits.


def nodes_missing(missing: Sequence[object], values: Mapping[str, str], waited_seconds: float) -> Failure:
    """The failure of a rendezvous that timed out. `missing` is empty if it is not known which nodes they are."""
    host, port, nodes = values["master_addr"], values["master_port"], values["num_nodes"]
    named = ", ".join(map(str, missing[:_MOST_NAMED])) + (", ..." if len(missing) > _MOST_NAMED else "")
    noun = "nodes" if len(missing) > 1 else "node"
    who = f"{noun} {named} of {nodes}" if missing else f"one of the {nodes} nodes"
    return Failure(
        f"{who} did not arrive at {host}:{port} within {waited_seconds:g} s; "
        "read the log of that node, and check that it can reach this address"
    )


class _Connection:
    """A socket that carries lines, and never blocks."""

    def __init__(self, opened: socket.socket) -> None:
        opened.setblocking(False)
        self.socket = opened
        self.ended = False
        self._unfinished = b""

    def send(self, *words: object) -> None:
        with contextlib.suppress(OSError):  # `receive` finds that the other side has gone.
            self.socket.sendall(" ".join(map(str, words)).encode() + b"\n")

    def receive(self) -> list[list[str]]:
        """The words of each line that has arrived since the last call."""
        try:
            chunk = self.socket.recv(_LONGEST_LINE_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            chunk = b""
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        self.ended = not chunk or len(self._unfinished) > _LONGEST_LINE_BYTES
        return [line.decode(errors="replace").split(" ") for line in lines]


class Rendezvous:
    """One node's part in the meeting. `values` are the node's, with the master's address as the scheduler gave it."""

    def __init__(self, fingerprint: str, values: Mapping[str, str], children: Children) -> None:
        self._fingerprint, self._values, self._children = fingerprint, values, children
        self._node, self._nodes = int(values["node_rank"]), int(values["num_nodes"])
        self._host, self._port = values["master_addr"].strip("[]"), int(values["master_port"])
        self._peers: dict[_Connection, int] = {}

    def meet(self, timeout_seconds: float) -> None:
        """Return once every node has arrived and the master's port is free again."""
        if self._nodes == 1:
            return
        self._children.log.say(f"waiting for all {self._nodes} nodes at {self._host}:{self._port}")
        if missing := self._gather(timeout_seconds) if self._node == 0 else self._join(timeout_seconds):
            raise nodes_missing(missing, self._values, timeout_seconds)

    def finish(self) -> None:
        """Wait for the other nodes' workers, since a scheduler may end the whole job when one of its nodes exits."""

        def all_ended() -> bool:
            for peer in self._peers:
                peer.receive()
            return all(peer.ended for peer in self._peers)

        if self._node != 0:
            for peer in self._peers:
                with contextlib.suppress(OSError):
                    peer.socket.shutdown(socket.SHUT_WR)
        self._children.wait(lambda: self._children.told_to_stop or all_ended(), _EXIT_BARRIER_SECONDS)

    def close(self) -> None:
        for peer in self._peers:
            peer.socket.close()

    def _gather(self, timeout_seconds: float) -> Sequence[object]:
        """Node 0's part. Returns the nodes that are missing."""
        with listen(self._host, self._port) as listener, selectors.DefaultSelector() as selector:
            listener.setblocking(False)
            selector.register(listener, selectors.EVENT_READ)

            def all_arrived() -> bool:
                self._accept(listener, selector)
                for key, _ in selector.select(0):
                    if key.data:
                        self._serve(key.data, selector)
                return not self._missing()

            self._wait(all_arrived, timeout_seconds)
            for key in selector.get_map().values():
                if key.data and key.data not in self._peers:
                    key.data.socket.close()
        missing = self._missing()
        for peer in self._peers:
            peer.send(*(("missing", *missing) if missing else ("start",)))
        return missing

    def _accept(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                connection = _Connection(listener.accept()[0])
                selector.register(connection.socket, selectors.EVENT_READ, connection)

    def _serve(self, connection: _Connection, selector: selectors.BaseSelector) -> None:
        for words in connection.receive():
            if words[:-1] == ["node", self._fingerprint] and words[-1] in map(str, range(1, self._nodes)):
                # A node that was started again takes the place of its earlier self.
                self._peers = {peer: node for peer, node in self._peers.items() if node != int(words[-1])}
                self._peers[connection] = int(words[-1])
            elif words == ["who"] and connection in self._peers:
                if missing := self._missing():
                    connection.send("missing", *missing)
            else:
                connection.ended = True  # It is a node of another run, or no node at all.
        if connection.ended:
            self._peers.pop(connection, None)
            selector.unregister(connection.socket)
            connection.socket.close()

    def _missing(self) -> list[int]:
        return sorted(set(range(1, self._nodes)) - set(self._peers.values()))

    def _join(self, timeout_seconds: float) -> Sequence[object]:
        """The part of every other node. Returns the nodes that are missing.

        It keeps trying, since node 0 may have no address yet, or its port may still belong to the previous try.
        """
        deadline, pause_seconds = time.monotonic() + timeout_seconds, 0.05
        while True:
            if master := self._connect():
                self._peers = {master: 0}
                master.send("node", self._fingerprint, self._node)
                answer = self._answer(master, deadline - time.monotonic())
                if not answer and not master.ended:
                    master.send("who")
                    answer = self._answer(master, _ANSWER_SECONDS)
                if answer[:1] in (["start"], ["missing"]):
                    return answer[1:]
                master.socket.close()
            if time.monotonic() >= deadline:
                return [0]
            self._children.pause(pause_seconds)
            pause_seconds = min(pause_seconds * 1.5, _LONGEST_RETRY_SECONDS)

    def _connect(self) -> _Connection | None:
        try:
            return _Connection(socket.create_connection((self._host, self._port), _CONNECT_SECONDS))
        except OSError:
            return None

    def _answer(self, master: _Connection, timeout_seconds: float) -> list[str]:
        lines: list[list[str]] = []

        def has_answered() -> bool:
            lines.extend(master.receive())
            return bool(lines) or master.ended

        self._wait(has_answered, timeout_seconds)
        return lines[0] if lines else []

    def _wait(self, done: Callable[[], bool], timeout_seconds: float) -> None:
        self._children.wait(lambda: self._children.told_to_stop or done(), timeout_seconds)
        if self._children.told_to_stop:
            raise Stopped
