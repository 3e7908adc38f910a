"""The built-in workloads against ordinary scripts, each on two ranks with one thread apiece.

Both contestants are started once and take turns: while one trains for a round, the other's processes are stopped.
A round lasts from one line of progress to the next, so start-up is not counted.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.comparing import medians

_RANKS = 2
_THEIR_LLAMA = "benchmarks.contestants.transformers_llama"
_CUSTOM = {"layers": 12, "hidden": 192, "heads": 4, "kv_heads": 4, "ffn": 768, "vocab": 65536}
CASES = {
    "llama-tiny": ({"workload": "llama", "log_every": 10}, _THEIR_LLAMA, 15, 1.2),
    "llama-custom": ({"workload": "llama", "model": _CUSTOM, "micro_batch": 4, "log_every": 1}, _THEIR_LLAMA, 7, 1.2),
    "fashion-mnist": ({"workload": "fashion-mnist", "log_every": 10}, "benchmarks.contestants.plain_cnn", 15, 1.3),
}
"""The options, whose `log_every` is the steps of a round; the other contestant; the rounds; the speed-up to reach."""


class Contestant:
    def __init__(self, ranks: list[subprocess.Popen[str]]) -> None:
        self._ranks = ranks

    def round(self) -> None:
        self.signal(signal.SIGCONT)
        if not any(line.startswith("step ") for line in self._ranks[0].stdout or ()):
            sys.exit(f"{self._ranks[0].args} ended early")
        self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        for rank in self._ranks:
            rank.send_signal(number)


def rank_environments(output: str) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(_RANKS)),
        **dict.fromkeys(["OMP_NUM_THREADS", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"),
        **{
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "TRAINSTACK_OUTPUT": output,
            "GLOO_SOCKET_IFNAME": "lo",
        },
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(_RANKS)]


@contextlib.contextmanager
def started(module: str, options: dict[str, Any]) -> Iterator[Contestant]:
    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", module, json.dumps(options)]
        environments = rank_environments(output)
        ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for env in environments]
        contestant = Contestant([stack.enter_context(rank) for rank in ranks])
        stack.callback(contestant.signal, signal.SIGKILL)
        contestant.round()
        yield contestant


def measure(name: str) -> bool:
    options, other, rounds, target = CASES[name]
    options = options | {"steps": options["log_every"] * (rounds + 4), "checkpoint_every": 0}
    with started("trainstack_trainer", options) as ours, started(other, options) as theirs:
        seconds = medians({"ours": ours.round, "theirs": theirs.round}, rounds)
    our_step, their_step = (1000 * each / options["log_every"] for each in seconds.values())
    ratio = their_step / our_step
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{name}: {our_step:.1f} ms a step; theirs: {their_step:.1f} ms; {ratio:.2f}x as fast ({target}x: {verdict})")
    return ratio >= target


if __name__ == "__main__":
    verdicts = [measure(name) for name in sys.argv[1:] or CASES]
    sys.exit(not all(verdicts))
