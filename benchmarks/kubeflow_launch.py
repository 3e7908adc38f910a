"""A finished 2-node all-reduce: `pulumi up --skip-preview` against a script on the Kubeflow SDK.

Both start a new process, use one existing queue and the same image, and have no CPU limit. Run it on the test cluster.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.comparing import compare, medians
from tests.harness.kubernetes_bed import KubeflowBed
from tests.harness.project import Project, isolated_environment

_SDK_SCRIPT = """
import os, sys
from kubeflow.trainer import CustomTrainer, KubernetesBackendConfig, TrainerClient, options
from benchmarks.all_reduce import all_reduce

client = TrainerClient(KubernetesBackendConfig(namespace=sys.argv[1], config_file=os.environ["TEST_KUBECONFIG"]))
trainer = CustomTrainer(func=all_reduce, num_nodes=2, image=os.environ["TEST_IMAGE"])
queued = options.Labels({"kueue.x-k8s.io/queue-name": "bench"})
client.wait_for_job_status(client.train(runtime="torch-distributed", trainer=trainer, options=[queued]))
"""
_ROUNDS = 7


def main() -> bool:
    with tempfile.TemporaryDirectory() as name, KubeflowBed(Path(name)) as bed:
        platform = Project(bed.folder / "bench", isolated_environment(bed.folder) | bed.environment, bed)
        platform.create()
        platform.write(queues={"q": {"kubernetes": {"name": "bench"}}})
        platform.up()
        shutil.copy(Path(__file__).with_name("all_reduce.py"), platform.path / "src")
        run = {"code": "src", "function": "all_reduce:all_reduce", "nodes": 2, "queue": "q", "wait": "completed"}
        stacks = [platform.other_stack(f"round-{number}") for number in range(_ROUNDS + 1)]
        for stack in stacks:
            stack.write({"a": run | {"cpus_per_node": None}}, queues={"q": {"existing": "bench"}})
        fresh = iter(stacks)
        script = [sys.executable, "-c", _SDK_SCRIPT, bed.namespace]
        cases = {"trainstack": lambda: next(fresh).up(), "the SDK": lambda: subprocess.run(script, check=True)}
        return compare(medians(cases, _ROUNDS), "trainstack", "the SDK", 1.15)


if __name__ == "__main__":
    sys.exit(not main())
