"""A finished all-reduce of two processes on this machine: `pulumi up --skip-preview` against the alternatives.

The run names no launcher. It is compared with bare torchrun, submitit and TorchX. Each starts as a new process, with
the same Python and PyTorch. The peers go into a temporary folder, since TorchX needs an older urllib3 than we do.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.comparing import compare, medians
from benchmarks.preview import new_project

_PEERS = ("submitit==1.5.4", "torchx==0.7.0")
_ROUNDS = 7
_TARGETS = {"torchrun": 0.9, "submitit": 1.3, "TorchX": 1}
_SUBMITIT = """
import os, submitit
from all_reduce import all_reduce

def task():
    submitit.helpers.TorchDistributedEnvironment().export()
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    all_reduce()

executor = submitit.LocalExecutor("submitit")
executor.update_parameters(tasks_per_node=2, timeout_min=5)
job = executor.submit(task)
job.results()
"""


def main(folder: Path) -> bool:
    peers = folder / "peers"
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode", "--target", str(peers)]
    subprocess.run([*install, "--python", sys.executable, *_PEERS], check=True)
    project = new_project(folder, "bench")
    source = project.path / "src"
    shutil.copy(Path(__file__).with_name("all_reduce.py"), source)
    shutil.copy(source / "all_reduce.py", peers)
    run = {"code": "src", "script": "all_reduce.py", "processes_per_node": 2, "wait": "completed"}
    stacks = [project.other_stack(f"round-{number}") for number in range(_ROUNDS + 1)]
    for stack in stacks:
        stack.write_config({"runs": {"a": run}})
    fresh, empty = iter(stacks), new_project(folder, "empty")
    empty.write_program("")
    environment = project.environment | {"PYTHONPATH": str(peers), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def peer(*words: str) -> None:
        subprocess.run([sys.executable, *words], cwd=peers, env=environment, check=True, capture_output=True)

    torchx = ("-m", "torchx.cli.main", "run", "-s", "local_cwd", "dist.ddp", "-j", "1x2", "--script", "all_reduce.py")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "all_reduce.py")
    cases = {
        "trainstack": lambda: next(fresh).up(),
        "torchrun": lambda: peer(*torchrun),
        "submitit": lambda: peer("-c", _SUBMITIT),
        "TorchX": lambda: peer(*torchx),
        "empty": empty.up,
    }
    seconds = medians(cases, _ROUNDS)
    print(f"`pulumi up` of an empty program: {seconds['empty']:.2f} s")
    met = [compare(seconds, "trainstack", name, target) for name, target in _TARGETS.items()]
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not main(Path(name)))
