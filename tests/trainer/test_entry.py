"""What other code calls: the command line and ``report``."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch

import trainstack_trainer
from trainstack_trainer import report


@pytest.fixture
def metrics_file(tmp_path, monkeypatch):
    for name in ["RANK", "TRAINSTACK_NODE_RANK", "TRAINSTACK_METRICS"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRAINSTACK_OUTPUT", str(tmp_path))
    return tmp_path / "metrics.jsonl"


def test_report_appends_strict_json(metrics_file):
    report(step=numpy.int64(1), loss=torch.tensor(0.5, requires_grad=True))
    report(loss=float("nan"), norms=torch.tensor([1.0, float("inf")]), path=Path("/a"))
    assert metrics_file.read_text().splitlines() == [
        '{"step": 1, "loss": 0.5}',
        '{"loss": null, "norms": [1.0, null], "path": "/a"}',
    ]


@pytest.mark.parametrize(("name", "value"), [("RANK", "1"), ("TRAINSTACK_NODE_RANK", "1"), ("TRAINSTACK_OUTPUT", "")])
def test_report_is_silent_on_other_ranks_and_outside_a_run(metrics_file, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    report(step=1)
    assert not metrics_file.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "gpt"}, "one of llama, mlp"),
        ({"workload": "mlp", "step": 3}, "mlp has no key step"),
        ({"workload": "mlp", "steps": 0}, "steps is 0"),
        ({"workload": "llama", "model": {"kv_heads": 3}}, "model.kv_heads is 3"),
        ({"workload": "mlp", "lr": "0.1"}, "lr is '0.1'; give a number"),
        ({"workload": "mlp", "compile": "false"}, "compile is 'false'; give true or false"),
        ({"workload": "llama", "model": {"heads": None}}, "heads is None; give a whole number"),
        ({"workload": "llama", "data": 5}, "data is 5"),
        ({"workload": "llama", "sequence_length": 0}, "sequence_length is 0"),
        ({"workload": "mlp"}, "the built-in workloads need torch"),
    ],
)
def test_from_a_zip_without_torch_each_mistake_is_one_line(tmp_path, options, message):
    package = Path(trainstack_trainer.__file__).parent
    archive = shutil.make_archive(str(tmp_path / "code"), "zip", package.parent, package.name)
    result = subprocess.run(
        [sys.executable, "-S", "-m", "trainstack_trainer", json.dumps(options)],
        env={"PYTHONPATH": archive, "TRAINSTACK_OUTPUT": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line
