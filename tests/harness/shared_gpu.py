"""Lets several ranks use the real NCCL on a machine with one GPU."""


def as_its_own_host(rank):
    """A rank's variables. NCCL refuses two ranks on one GPU of a host, so each claims another host, over loopback."""
    return {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
