"""A nanotron run through the real `pulumi`, with a stand-in for its training script."""

from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.targets("local")

STAND_IN = """
import argparse, json, os, pathlib, sys, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--config-file", required=True)
config = yaml.safe_load(open(parser.parse_args().config_file))
degrees, saving = config["parallelism"], config["checkpoints"]
assert degrees["dp"] * degrees["tp"] * degrees["pp"] == int(os.environ["WORLD_SIZE"])
assert (os.environ["CUDA_DEVICE_MAX_CONNECTIONS"], os.environ["WANDB_MODE"]) == ("1", "disabled")
if os.environ["RANK"] == "0" and not saving.get("resume_checkpoint_path"):
    pathlib.Path(saving["checkpoints_path"], "5").mkdir(parents=True)
    pathlib.Path(saving["checkpoints_path"], "latest.txt").write_text("5")
    sys.exit("the first try dies after a checkpoint")
if os.environ["RANK"] == "0":
    step = int(pathlib.Path(saving["resume_checkpoint_path"], "latest.txt").read_text())
    seen = {"resumed": step, "eps": config["optimizer"]["optimizer_factory"]["adam_eps"]}
    print(json.dumps(seen), file=open(os.environ["TRAINSTACK_METRICS"], "a"))
"""


def test_a_preset_resumes_and_its_kept_config_is_a_run_of_its_own(project):
    (project.path / "src" / "run_train.py").write_text(STAND_IN)
    run = {"code": "src", "gpus_per_node": 1, "retries": 1, "wait": "completed"}
    project.write({"a": run | {"nanotron": {"model": "1b", "parallel": {"tp": 2}}}}, target={"emulate_gpus": 2})
    assert "1,090,586,624 parameters; 16 sequences and 65,536 tokens a step" in project.preview()
    project.up()
    done = project.outputs()["runs"]["a"]
    assert (done["state"], done["gpus"], done["metrics"]) == ("completed", 2, {"resumed": 5, "eps": 1e-8})
    project.assert_no_changes()

    kept = yaml.safe_load(Path(done["output"], "nanotron.yaml").read_text())
    (project.path / "own.yaml").write_text(yaml.safe_dump(kept))
    project.write({"a": run | {"nanotron": {"config": "own.yaml"}, "launcher": "direct"}}, target={"emulate_gpus": 2})
    project.up()
    assert project.outputs()["runs"]["a"]["gpus"] == 2
    project.assert_no_changes()
    kept["tokens"]["train_steps"] = 20_000
    (project.path / "own.yaml").write_text(yaml.safe_dump(kept))
    assert "nanotron_config.tokens.train_steps: 10000 => 20000" in project.preview()
