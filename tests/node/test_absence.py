"""A node that never joins, under the real torchrun."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore


def test_a_node_that_never_arrives_is_named(run):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", run.port)) == 0

    run.script("", launcher="torchrun", nodes=4)
    run.start(0)
    run.start(2)
    run.until(is_listening)
    store = TCPStore("127.0.0.1", run.port, is_master=False, timeout=timedelta(seconds=120))
    store.wait(["none/torchelastic/role_info/2"])
    assert run.set(peer_timeout_seconds=0.1).finish(1) == 1
    assert f"node 3 of 4 did not arrive at 127.0.0.1:{run.port} within 0.1 s" in run.log(1)


def test_the_first_node_is_named_if_nothing_listens(run):
    assert run.script("", launcher="torchrun", nodes=2, peer_timeout_seconds=0.1).finish(1) == 1
    assert run.record().error.startswith("node 0 of 2 did not arrive")
