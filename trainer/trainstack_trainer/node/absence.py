"""Names the nodes that a rendezvous is still waiting for. torchrun says only how many have come."""

from __future__ import annotations

from collections.abc import Mapping

from .children import Children
from .errors import Failure

# Each agent but the first, which hosts the store, writes this key as soon as it has connected.
_PROBE = """
import socket, sys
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
_MOST_NAMED = 16
PROBE_SECONDS = 120


def absence(
    python: str, values: Mapping[str, str], env: Mapping[str, str], children: Children, waited_seconds: float
) -> Failure:
    host, port, nodes = values["master_addr"], values["master_port"], values["num_nodes"]
    printed = bytearray()
    children.finish(children.start([python, "-c", _PROBE, host, port, nodes], env, stdout=printed), PROBE_SECONDS)
    _, found, answer = printed.decode(errors="replace").rpartition("absent:")
    missing = [node for node in answer.split() if found and node != values["node_rank"]]
    named = ", ".join(missing[:_MOST_NAMED]) + (", ..." if len(missing) > _MOST_NAMED else "")
    who = f"node{'s' * (len(missing) > 1)} {named} of {nodes}" if missing else f"one of the {nodes} nodes"
    return Failure(
        f"{who} did not arrive at {host}:{port} within {waited_seconds:g} s; "
        "read the log of that node, and check that it can reach this address"
    )
