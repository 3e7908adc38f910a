"""The ranks' first meeting. PyTorch's own time-out says how many ranks came, but not which."""

from __future__ import annotations

import os
import socket
import time
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from trainstack_trainer.errors import TrainerError

_POLL_SECONDS = 0.05
_STORE_TIMEOUT = timedelta(minutes=30)
_MOST_NAMED = 16


def meet(rank: int, count: int, timeout_seconds: float) -> Store:
    """Return the run's store, once every rank has reached it."""
    host, port = _variable("MASTER_ADDR"), int(_variable("MASTER_PORT"))
    deadline = time.monotonic() + timeout_seconds
    missing = [0]
    hosting = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if hosting or _is_listening(host, port, deadline):
        try:
            server = TCPStore(host, port, is_master=hosting, timeout=_STORE_TIMEOUT, wait_for_workers=False)
        except DistError as error:
            cause = str(error).splitlines()[0]
            raise TrainerError(f"cannot open the ranks' store at {host}:{port}: {cause}; check the port") from None
        store = PrefixStore(f"trainstack/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
        if not (missing := _absent(store, rank, count, deadline)):
            return store
    named = ", ".join(map(str, missing[:_MOST_NAMED])) + (", ..." if len(missing) > _MOST_NAMED else "")
    raise TrainerError(
        f"rank{'s' * (len(missing) > 1)} {named} of {count} did not arrive at {host}:{port} within "
        f"{timeout_seconds:g} s; read the log of that node, check that it can reach this address, or raise peer_timeout"
    )


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise TrainerError(f"WORLD_SIZE is above 1, but {name} is not set; start the ranks with torchrun, or set it")
    return os.environ[name]


def _is_listening(host: str, port: int, deadline: float) -> bool:
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return True
        except OSError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)


def _absent(store: Store, rank: int, count: int, deadline: float) -> list[int]:
    missing = [0]
    try:
        store.append("arrived", f"{rank} ")  # type: ignore[attr-defined]
        while True:
            arrived = set(map(int, store.get("arrived").split()))
            missing = [other for other in range(count) if other not in arrived]
            if not missing or time.monotonic() >= deadline:
                return missing
            time.sleep(_POLL_SECONDS)
    except DistError:
        # Rank 0 began to wait earlier, and has given up on the same ranks.
        return missing
