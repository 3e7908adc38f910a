"""Nodes as hosts of their own: each has a network namespace, a host name and an /etc/hosts."""

import shlex
import shutil
import subprocess
import sys

import pytest

ALL_REDUCE = """
    import torch, torch.distributed as dist
    from datetime import timedelta
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print("total", total.item())
    dist.destroy_process_group()
"""
SET_UP = """
    hostname node{node}
    mount --bind {folder}/hosts-{node} /etc/hosts
    mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
    ip link add spare type veth peer name unused
    ip address add 10.8.{node}.1/24 dev spare
    for name in lo spare unused; do ip link set $name up; done
"""
DEBIAN = "127.0.1.1 node0", "127.0.1.1 node1\n10.9.0.1 node0"


class Hosts:
    """node0 and node1, joined by `cable`. Each also has `spare`, which comes first and leads nowhere."""

    def __init__(self, run):
        self.run, self.launcher, self.holders = run, run.command, []

    def create(self):
        for node in range(2):
            holder = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
            self.holders.append(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            self.holders[-1].stdout.readline()
            self.names(node, "")
            (self.run.folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\n")
            self.shell(node, SET_UP.format(node=node, folder=shlex.quote(str(self.run.folder))))
        self.shell(0, f"ip link add cable type veth peer name cable netns {self.holders[1].pid}")
        for node in range(2):
            self.shell(node, f"ip address add 10.9.0.{node + 1}/24 dev cable; ip link set cable up")

    def enter(self, node):
        return ["nsenter", f"--target={self.holders[node].pid}", "--net", "--uts", "--mount", f"--wd={self.run.folder}"]

    def shell(self, node, line):
        subprocess.run([*self.enter(node), "sh", "-ec", line], check=True)

    def names(self, node, text):
        (self.run.folder / f"hosts-{node}").write_text(f"127.0.0.1 localhost\n{text}\n")

    def start(self, node, master):
        self.run.command = [*self.enter(node), *self.launcher]
        return self.run.start(node, {"T_ADDR": master, "GLOO_SOCKET_IFNAME": None})

    def chosen(self, node, names, master, **keys):
        """What a command finds in the variable."""
        self.names(node, names)
        self.run.shell('echo "${GLOO_SOCKET_IFNAME-unset}"', **{"nodes": 2, **keys})
        assert self.start(node, master).wait() == 0, self.run.log(node)
        return self.run.lines(node)[-1]


@pytest.fixture
def hosts(run):
    probe = ["unshare", "--net", "--uts", "--mount", "ip", "link", "add", "type", "veth"]
    if sys.platform != "linux" or not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs root and `ip`, to make network namespaces")
    made = Hosts(run)
    try:
        made.create()
        yield made
    finally:
        for holder in made.holders:
            holder.communicate()


@pytest.mark.parametrize("without_agent", [True, False])
def test_two_hosts_reduce_although_one_name_is_loopback_and_the_other_unknown(run, hosts, without_agent):
    hosts.names(0, "127.0.1.1 node0")
    hosts.names(1, "10.9.0.1 node0")
    hosts.shell(0, "ip route add default dev spare")
    run.script(ALL_REDUCE, launcher="torchrun", without_agent=without_agent, nodes=2)
    nodes = [hosts.start(node, "node0") for node in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], run.log(0) + run.log(1)
    assert all("total 3" in run.lines(node) and "GLOO_SOCKET_IFNAME=cable" in run.log(node) for node in range(2))


@pytest.mark.parametrize(
    ("node", "names", "master", "keys", "expected"),
    [
        (1, DEBIAN[1], "node0", {}, "cable"),
        (0, "", "10.9.0.1", {}, "cable"),
        (1, "10.7.0.7 node1", "10.9.0.1", {}, "cable"),
        (1, "10.9.0.2 node1", "10.9.0.1", {}, "unset"),
        (1, DEBIAN[1], "node0", {"env": {"GLOO_SOCKET_IFNAME": "mine"}}, "mine"),
        (1, DEBIAN[1], "node0", {"setup": ["export GLOO_SOCKET_IFNAME="], "peer_timeout_seconds": 0.2}, ""),
        (1, "", "127.0.0.1", {}, "lo"),
        (0, "", "node0", {"nodes": 1}, "lo"),
        (0, DEBIAN[0], "node0", {"nodes": 1}, "unset"),
    ],
)
def test_the_interface_is_named_only_where_gloo_needs_it_and_the_user_has_not(
    hosts, node, names, master, keys, expected
):
    assert hosts.chosen(node, names, master, **keys) == expected


def test_a_master_that_no_node_has_reached_yet_takes_its_default_route(hosts):
    hosts.shell(0, "ip route add default dev cable")
    assert hosts.chosen(0, DEBIAN[0], "node0") == "cable"


def test_the_route_to_the_master_may_be_over_ipv6(hosts):
    hosts.shell(1, "ip address add fd00::2/64 dev cable nodad")
    assert hosts.chosen(1, "", "fd00::1") == "cable"


def test_a_master_that_cannot_resolve_its_own_name_meets_on_loopback(run, hosts):
    run.shell("echo $MASTER_ADDR", launcher="direct")
    assert hosts.start(0, "node0").wait() == 0
    assert run.lines() == ["127.0.0.1"]


def test_a_pod_keeps_its_name_in_the_cluster_although_that_does_not_resolve_yet(run, hosts):
    hosts.names(0, "10.9.0.1 node0")
    run.shell("echo $MASTER_ADDR", launcher="direct")
    assert hosts.start(0, "node0.job").wait() == 0
    assert run.lines() == ["node0.job"]
