import json
import sys

from trainstack_trainer.node.records import is_completed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
REPORT = """
import json, os, sys

def report():
    import torch
    from accelerate import Accelerator
    own = Accelerator()
    total = own.reduce(torch.tensor(own.process_index + 1)).item()
    seen = {"ranks": own.num_processes, "total": total, "precision": own.mixed_precision, "args": sys.argv[1:]}
    seen |= {"debug": own.state.debug, "devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with open(os.path.join(os.environ["TRAINSTACK_OUTPUT"], f"rank-{own.process_index}"), "w") as file:
        json.dump(seen, file)
    own.end_training()

if __name__ == "__main__":
    report()
"""
STALE = {"distributed_type": "MULTI_CPU", "num_machines": 4, "machine_rank": 3, "num_processes": 32, "gpu_ids": "6,7"}


def test_two_nodes_on_cpus_are_ranks_0_and_1_whatever_the_default_config(run, awkward):
    default = run.folder / "hub" / "accelerate" / "default_config.yaml"
    default.parent.mkdir(parents=True)
    default.write_text(json.dumps(STALE | {"mixed_precision": "bf16", "debug": True}))
    run.script(REPORT, launcher="accelerate", nodes=2, args=awkward, env=LOOPBACK)
    given = {"HF_HOME": str(run.folder / "hub"), "CUDA_VISIBLE_DEVICES": None, "PET_NNODES": "9"}
    nodes = [run.start(node, given) for node in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], run.log()
    assert is_completed(run.records())
    expected = {"ranks": 2, "total": 3, "precision": "no", "args": awkward, "debug": False, "devices": None}
    assert run.read("rank-0") == run.read("rank-1") == expected


def test_a_config_file_gives_its_options_but_not_its_ranks(run):
    (run.folder / "reporter.py").write_text(REPORT)
    config = STALE | {"mixed_precision": "bf16", "debug": True, "mpirun_config": {"mpirun_hostfile": "hosts"}}
    run.set(entry={"kind": "module", "name": "reporter"}, workdir=str(run.folder), env=LOOPBACK)
    run.set(launcher="accelerate", processes_per_node=2, accelerate={"config": config})
    assert run.finish(env={"CUDA_VISIBLE_DEVICES": None}) == 0, run.log()
    expected = {"ranks": 2, "total": 3, "precision": "bf16", "args": [], "debug": True, "devices": None}
    assert run.read("rank-1") == expected


def test_a_lone_function_gets_the_precision_and_its_failure_is_reported(run):
    source = "import os, sys\ndef train(code):\n    print(os.environ['ACCELERATE_MIXED_PRECISION'])\n    sys.exit(code)"
    options = {"config": {"mixed_precision": "fp16"}, "mixed_precision": "bf16"}
    run.set(entry={"kind": "function", "name": "train", "source": source, "params": {"code": 7}})
    assert run.set(launcher="accelerate", accelerate=options).finish() == 7, run.log()
    assert (run.record().error, run.record().last_lines) == ("rank 0 exited with code 7", ("bf16",))


def test_the_built_in_trainer_runs_under_it(run):
    from trainstack import RunSpec

    options = RunSpec(trainer={"workload": "mlp", "steps": 2}).trainer.options()
    assert run.set(entry={"kind": "trainer", "options": options}, launcher="accelerate").finish() == 0, run.log()
    assert run.metrics()["step"] == 2


def test_missing_accelerate_is_explained(run):
    python = run.folder / "bare-python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"')
    python.chmod(0o755)
    assert run.script("", launcher="accelerate", python=str(python)).finish() == 1
    assert "add accelerate to its `packages`" in run.record().error
