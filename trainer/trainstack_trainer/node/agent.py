"""Running workers under an agent such as torchrun.

The agent does the rendezvous, hosts the store and decides each rank's environment. But the program that it starts is
only a stub, which reports that environment and waits. The launcher starts the real workers as its own children.

If torchrun started them, it would rewrite `$` in their arguments, give them 30 seconds of grace whatever the run asks,
and report a failure only once their peers have ended, or not at all if a signal comes first.
"""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from .children import Children
from .environment import EnvironmentReport, open_fifo, report_command
from .errors import Failure, Stopped
from .rendezvous import nodes_missing

# Asks the store which nodes are missing. Every agent except node 0's, which hosts the store, writes its `role_info` key
# as soon as it has connected.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # The working folder could hide Python's own modules.
import socket
host, port, nodes = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
try:
    socket.create_connection((host, port), timeout=10).close()
except OSError:
    print("absent:", 0)
    sys.exit()
from datetime import timedelta
from torch.distributed import TCPStore
store = TCPStore(host, port, is_master=False, timeout=timedelta(seconds=10))
print("absent:", *(node for node in range(1, nodes) if not store.check([f"none/torchelastic/role_info/{node}"])))
"""
PROBE_SECONDS = 120


def rendezvous_options(peer_timeout_seconds: float) -> str:
    """The agent's time-out. It exceeds the launcher's, which can then still ask the store who is missing."""
    return f"timeout={math.ceil(peer_timeout_seconds) + PROBE_SECONDS}"


def module_command(python: str, module: str, scratch: Path) -> list[str]:
    """Like `python -m`, which would let a `types.py` in the working folder hide Python's own."""
    script = scratch / "trainstack_agent.py"
    source = f"import runpy\nrunpy.run_module({module!r}, run_name='__main__', alter_sys=True)\n"
    script.write_text(source)
    return [python, str(script)]


def torchrun_command(python: str, values: Mapping[str, str], peer_timeout_seconds: float, scratch: Path) -> list[str]:
    """The torchrun command, without the program. With static ranks the head node need not recognise its own name."""
    return [
        *module_command(python, "torch.distributed.run", scratch),
        f"--nnodes={values['num_nodes']}",
        f"--nproc-per-node={values['processes_per_node']}",
        f"--node-rank={values['node_rank']}",
        f"--master-addr={values['master_addr']}",
        f"--master-port={values['master_port']}",
        f"--rdzv-conf={rendezvous_options(peer_timeout_seconds)}",
        *("--rdzv-backend=static", "--max-restarts=0", "--no-python"),
    ]


class Agent:
    """A running torchrun or `accelerate launch`, with one stub for each local rank."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        processes: int,
        env: Mapping[str, str],
        children: Children,
        scratch: Path,
        through_torchrun: bool = True,
    ) -> None:
        self._name = name
        self._children = children
        self._reports = [EnvironmentReport(children, scratch / f"rank-{index}") for index in range(processes)]
        self._release = open_fifo(scratch / "release")
        # torchrun reads any of its options from PET_*, which Kubeflow sets.
        self._hidden = {name: value for name, value in env.items() if name.startswith("PET_")}
        self._env = {name: value for name, value in env.items() if name not in self._hidden}
        stub = str(_write_stub(scratch, '"$LOCAL_RANK"' if through_torchrun else "0"))
        if through_torchrun:
            stub = stub.replace("$", "$$")
        self._process = children.start([*command, "/bin/sh", stub], self._env)

    @property
    def ended(self) -> bool:
        return self._process.status is not None

    def rendezvous(self, python: str, values: Mapping[str, str], timeout_seconds: float) -> list[dict[str, str]]:
        """Wait for the other nodes, and return each local rank's environment."""
        reports, children = self._reports, self._children

        def all_arrived() -> bool:
            return all(report.arrived for report in reports)

        children.wait(lambda: children.told_to_stop or self.ended or all_arrived(), timeout_seconds)
        if children.told_to_stop or (self.ended and children.stop_follows()):
            raise Stopped
        if self.ended:
            raise self.failure()
        if not all_arrived():
            failure = missing_nodes_failure(python, values, self._env, children, timeout_seconds)
            # The last node may have come while the store was being asked.
            if not all_arrived():
                raise failure
        return [{**self._hidden, **report.environment(self._env)} for report in reports]

    def failure(self) -> Failure:
        return self._process.failure(self._name)

    def finish(self) -> None:
        """Let the agent wait for the other nodes, whose workers may still need the store that it hosts."""
        # The workers have succeeded. If the first node's agent leaves first, the others print a harmless traceback.
        self._process.stream.muted = True
        os.write(self._release, b"\n" * len(self._reports))
        self._children.wait(lambda: self.ended or self._children.told_to_stop)


def _write_stub(scratch: Path, local_rank: str) -> Path:
    folder = shlex.quote(str(scratch))
    report = report_command(f"{folder}/rank-{local_rank}")
    path = scratch / "stand-in.sh"
    # The stub opens `release` first, while the launcher surely holds that FIFO, so the launcher's death ends the read.
    path.write_bytes(os.fsencode(f"exec <{folder}/release\n{report}\nread -r released\n"))
    return path


def missing_nodes_failure(
    python: str, values: Mapping[str, str], env: Mapping[str, str], children: Children, waited_seconds: float
) -> Failure:
    """The failure for a rendezvous that timed out, naming the missing nodes. torchrun says only how many have come."""
    host, port, nodes = values["master_addr"], values["master_port"], values["num_nodes"]
    printed = bytearray()
    children.finish(children.start([python, "-c", _PROBE, host, port, nodes], env, stdout=printed), PROBE_SECONDS)
    _, found, answer = printed.decode(errors="replace").rpartition("absent:")
    missing = [node for node in answer.split() if found and node != values["node_rank"]]
    return nodes_missing(missing, values, waited_seconds)
