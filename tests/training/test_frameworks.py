"""The examples of other people's frameworks, deployed as they are shipped, and each killed in the middle."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.local.examples import REPOSITORY
from trainstack_trainer.node import records

pytestmark = pytest.mark.targets("local")

RUNS = yaml.safe_load((REPOSITORY / "stacks" / "Pulumi.frameworks.yaml").read_text())["config"]["runs"]
# A file that exists once the run's first checkpoint is whole, that checkpoint's step, and the last step that is logged.
EXPECTED = {
    "transformers": ("checkpoint-10/trainer_state.json", 10, 30),
    "lightning": ("code-*/lightning_logs/*/checkpoints/epoch=0-*.ckpt", 200, 999),
    "hydra": ("code-*/model.pt", 200, 1000),
}


def public_model(name):
    """The model's folder, or "" for random weights if the hub does not answer. The workers then need no network."""
    source = (
        "import huggingface_hub as hub, sys; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    )
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt", "special_tokens_map.json"]
    environment = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with contextlib.suppress(subprocess.SubprocessError):
        words = [sys.executable, "-c", source, name, *files]
        return subprocess.check_output(words, env=environment, text=True, timeout=180).strip()
    return ""


def last_worker(output):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            variables = process.environ()
            if (variables.get("TRAINSTACK_OUTPUT"), variables.get("RANK")) == (str(output), "1"):
                return process
    return None


def kill_after(pattern, output):
    """A short training leaves little time after its first checkpoint, so this looks often."""
    deadline, worker = time.monotonic() + 300, None
    while not (worker and any(path.stat().st_size for path in output.glob(pattern))):
        assert time.monotonic() < deadline, records.log_path(str(output), 0).read_text()
        worker = worker or last_worker(output)
        time.sleep(0.02 if worker else 0.3)
    worker.kill()


def steps_of_each_try(output):
    (path,) = output.glob("records/*/metrics-0.jsonl")
    tries = {}
    for line in map(json.loads, path.read_text().splitlines()):
        if "_try" in line:
            steps = tries.setdefault(line["_try"], [])
        elif "loss" in line:
            steps.append(line["step"])
    return tries


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_is_killed_resumes_and_its_curve_goes_on(project, name):
    run, (first_checkpoint, saved_step, last_step) = RUNS[name], EXPECTED[name]
    shutil.copytree(REPOSITORY / run["code"], project.path / run["code"])
    if name == "transformers":
        run = run | {"args": ["--model", public_model(run["args"][1]), *run["args"][2:]]}
    project.environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    project.write({name: run})
    project.up()
    output = Path(project.outputs()["runs"][name]["output"])
    kill_after(first_checkpoint, output)

    status = project.await_state(name, "completed", "failed")
    assert status["state"] == "completed", project.trainstack("logs", name)
    assert status["metrics"]["step"] >= last_step and status["metrics"]["loss"] < 0.7
    assert name == "hydra" or status["metrics"]["val_loss"] < 1
    tries = steps_of_each_try(output)
    assert saved_step < tries[1][0] and tries[1] == sorted(set(tries[1])) and tries[1][-1] == last_step
    assert tries[0][0] < saved_step, "the part of the curve from before the kill is lost"
    assert "from zero" not in project.trainstack("status")
    project.trainstack("report", "-o", "report.html")
    assert "<svg" in (project.path / "report.html").read_text()
