"""Three ways to run a workload: from the command line, and, to spare PyTorch's start-up, forked or in this process."""

import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.harness.shared_gpu import as_its_own_host
from trainstack_trainer.__main__ import _exit_at_once, main
from trainstack_trainer.options import parse_options
from trainstack_trainer.run import Run, StopRequest

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # Nor may it probe the machine that it runs on.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}


def _rank(options, environment, errors, prepare):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    if prepare:
        prepare()
    _exit_at_once(main([json.dumps(options)]))


class Folder:
    """A run's output folder, and what can be started on it."""

    def __init__(self, path: Path):
        self.path = path
        self.metrics_file = path / "metrics.jsonl"
        self.processes = []

    def start(self, options, ranks, **environment):
        shared = {**os.environ, **self._environment("run"), "MASTER_PORT": str(_free_port()), **environment}
        started = [
            subprocess.Popen(
                [sys.executable, "-m", "trainstack_trainer", json.dumps(options)],
                env={**shared, "WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]
        self.processes += started
        return started

    def fork(self, options, ranks, *, absent=(), prepare=None, **environment):
        """Each rank's exit code and standard error. Each first calls `prepare`, which must be importable."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["trainstack_trainer.loop", "torch._dynamo", __name__])
        shared = {**os.environ, **self._environment("run"), "MASTER_PORT": str(_free_port()), **environment}
        started = {}
        with tempfile.TemporaryDirectory() as scratch:
            try:
                for rank in sorted(set(range(ranks)) - set(absent)):
                    own = {**shared, "WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)}
                    own.pop("OMP_NUM_THREADS", None)
                    if options.get("device") == "cuda" and 0 < _count_gpus() < ranks:
                        own |= {**as_its_own_host(rank), "LOCAL_RANK": "0"}
                    errors = Path(scratch, str(rank))
                    started[errors] = context.Process(target=_rank, args=(options, own, errors, prepare))
                    started[errors].start()
                for process in started.values():
                    process.join()
            finally:
                for process in started.values():
                    process.kill()
            return [(process.exitcode, errors.read_text()) for errors, process in started.items()]

    def complete(self, options, ranks, **environment):
        """The losses by step, of a run that must succeed."""
        results = self.fork(options, ranks, **environment)
        assert [code for code, _ in results] == [0] * ranks, results[0][1] + results[-1][1]
        return dict(self.losses())

    def train(self, options, fingerprint="run", stop=False):
        from trainstack_trainer.loop import train

        with pytest.MonkeyPatch.context() as patch:
            for name, value in self._environment(fingerprint).items():
                patch.setenv(name, value)
            parsed = parse_options(json.dumps(options))
            return train(parsed, Run.from_environment(parsed), StopRequest(received=stop))

    def metrics(self):
        return [json.loads(line) for line in self.metrics_file.read_text().splitlines()]

    def losses(self):
        return [(line["step"], line["loss"]) for line in self.metrics() if "loss" in line]

    def checkpoints(self, fingerprint="run"):
        return sorted((self.path / "checkpoints" / fingerprint).iterdir())

    def _environment(self, fingerprint):
        return {
            "TRAINSTACK_OUTPUT": str(self.path),
            "TRAINSTACK_METRICS": str(self.metrics_file),
            "TRAINSTACK_FINGERPRINT": fingerprint,
            "TRAINSTACK_GPUS_PER_NODE": "0",
            "RANK": "0",
            "WORLD_SIZE": "1",
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }


def _count_gpus():
    import torch

    return torch.cuda.device_count()


def _free_port():
    # Below the kernel's ephemeral range, where no outgoing connection takes it while the ranks start.
    for port in random.SystemRandom().sample(range(10000, 20000), 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise RuntimeError("no free port")


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    folders = []

    def create():
        folders.append(Folder(tmp_path_factory.mktemp("run") / "it's a folder"))
        return folders[-1]

    yield create
    for folder in folders:
        for process in folder.processes:
            process.kill()
            process.communicate()


@pytest.fixture
def folder(new_folder):
    return new_folder()


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("caches"))
    caches = dict.fromkeys(["HF_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], home)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**OFFLINE, **caches}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, and on a busy machine their waiting for each other costs seconds."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
