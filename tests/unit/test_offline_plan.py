"""`plan` and `render` of a Python program. Each is a process of its own, since it sets Pulumi's mocks."""

import json
import subprocess
import sys

import yaml

PROGRAM = """
import pulumi
from trainstack import Queue, Sweep, TrainingRun
from settings import IMAGE

print("declaring")
gpus = pulumi.Config().require_int("gpus")
queue = Queue("q", gpus=8)
pulumi.runtime.invoke("cloud:index:look", {})
bucket = pulumi.CustomResource("cloud:index:Bucket", "b", {"url": None})
first = TrainingRun("first", module="train", gpus=gpus, queue=queue, image=pulumi.Output.from_input(IMAGE))
TrainingRun("scored", module="train", image=IMAGE, args=[first.checkpoint])
TrainingRun("late", module="train", image=IMAGE, args=[bucket.id])
Sweep("lr", sweep={"lr": [1, 2]}, module="train", args=["${{ lr }}"], image=IMAGE, gpus=1, after=[first])
"""


def trainstack(folder, *words):
    command = [sys.executable, "-c", "import sys, trainstack.cli.main as m; sys.exit(m.main())", *words, "-s", "dev"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def write(folder, program, **config):
    (folder / "Pulumi.yaml").write_text("name: p\nruntime: python\nconfig: {gpus: {default: 4}}\n")
    (folder / "Pulumi.dev.yaml").write_text(json.dumps({"config": config}))
    (folder / "settings.py").write_text("IMAGE = 'mine:1'")
    (folder / "__main__.py").write_text(program)


def test_a_program_is_planned_and_rendered_with_its_stacks_config(tmp_path):
    write(tmp_path, PROGRAM, target={"kind": "volcano"})
    done = trainstack(tmp_path, "plan", "--json")
    assert done.returncode == 0 and "`late` uses a value that is known only during `up`" in done.stderr, done.stderr
    assert [run["gpus"] for run in json.loads(done.stdout)["runs"].values()] == [4, 0, 0, 1, 1]
    done = trainstack(tmp_path, "render")
    assert done.stdout.count("kind: Job") == 1 and "Left out: run `scored`, since only `up` knows" in done.stderr
    documents = list(yaml.safe_load_all(trainstack(tmp_path, "render", "first").stdout))
    assert [documents[0]["kind"], documents[-1]["kind"]] == ["Queue", "Job"] and "mine:1" in json.dumps(documents[-1])


def test_a_program_that_fails_is_named_with_its_line_and_a_whole_stack_file_is_still_shown(tmp_path):
    write(tmp_path, "import os\nos.environ['NO_SUCH_THING']\n")
    done = trainstack(tmp_path, "plan")
    assert done.returncode == 1 and "failed, at line 2: KeyError" in done.stderr and "Traceback" not in done.stderr
    write(tmp_path, "import os\nos.environ['NO_SUCH_THING']\n", runs={"from-file": {"command": "true"}})
    done = trainstack(tmp_path, "plan")
    assert done.returncode == 0 and "the stack file alone" in done.stderr and "from-file" in done.stdout
    write(tmp_path, "import trainstack\ntrainstack.TrainingRun('big', gpus='many')", runs={"a": {"command": "true"}})
    done = trainstack(tmp_path, "plan")
    assert done.returncode == 1 and "runs.big.gpus" in done.stderr
