import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainstack_trainer.errors import TrainerError

MLP = {"workload": "mlp", "steps": 7}


def test_tensorboard_has_each_step_once_across_a_resume(folder):
    assert not folder.train({**MLP, "tensorboard": True}, stop=True)
    folder.complete({**MLP, "tensorboard": True}, ranks=2)
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == {"loss", "lr", "samples_per_second"}
    assert sorted(event.step for event in events.Scalars("loss")) == [*range(1, 8)]
    assert {event.step: event.value for event in events.Scalars("loss")} == pytest.approx(dict(folder.losses()))


def test_weights_and_biases_gets_one_run_with_every_loss(folder):
    losses = folder.complete({**MLP, "wandb": True, "project": "a-project"}, ranks=2)
    (journal,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    recorded = journal.read_bytes()
    assert b"a-project" in recorded
    assert [step for step, loss in losses.items() if repr(loss).encode() in recorded] == [*range(1, 8)]


@pytest.mark.parametrize("key", ["tensorboard", "wandb"])
def test_a_missing_package_is_explained(folder, monkeypatch, key):
    monkeypatch.setitem(sys.modules, key, None)
    with pytest.raises(TrainerError, match=f"needs the package {key}.*the run's packages"):
        folder.train({**MLP, key: True})


@pytest.mark.parametrize(("steps", "traced"), [(7, 3), (1, 1)])
def test_each_rank_writes_a_trace(folder, steps, traced):
    folder.complete({**MLP, "steps": steps, "profiler_path": "traces"}, ranks=2)
    for rank in range(2):
        events = json.loads((folder.path / "traces" / f"rank-{rank}.json").read_text())["traceEvents"]
        assert sum(event.get("name") == "Optimizer.step#SGD.step" for event in events) == traced
