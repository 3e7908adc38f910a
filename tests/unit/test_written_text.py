"""What users write as they would for a shell or for Python, and that Pulumi or the lack of a shell would change."""

import json

import pytest

from tests.unit.stacks import SETTINGS, definition_of, errors, plan, plan_file, plan_run
from trainstack.planning.written_order import with_params_as_written

STAGES = {"warmup": 1, "main": 8, "cooldown": 1}


def as_pulumi_passes(config):
    return json.loads(json.dumps(config, sort_keys=True))


@pytest.mark.parametrize(("run", "target"), [({"output": "$SCRATCH/x"}, {}), ({}, {"root": "${SCRATCH}"})])
def test_an_output_folder_that_starts_with_a_variable_is_refused_on_start(tmp_path, run, target):
    stack = plan(tmp_path, {"target": {"kind": "local", **target}, "runs": {"a": {"command": "true", **run}}})
    assert errors(stack) == []
    assert "no shell reads" in stack.runs["a"].blocker and "pulumi config set --path" in stack.runs["a"].blocker


def test_a_variable_further_on_gets_a_warning_and_an_unused_root_nothing(tmp_path):
    runs = {"a": {"command": "true", "output": "out/$USER"}, "b": {"command": "true", "output": "out/US$5"}}
    stack = plan(tmp_path, {"target": {"kind": "local", "root": "$SCRATCH"}, "runs": runs})
    (problem,) = stack.problems
    assert problem.path == ("runs", "a", "output") and problem.warning and not problem.blocks_start


@pytest.mark.parametrize(
    ("keys", "warnings"),
    [
        ("env: {D: '${{ d }}'}, sweep: [{d: 0.0}]", 1),
        ("args: ['${{ d }}'], sample: {count: 2, ranges: {d: {choice: [0.0, 0.5]}}}", 1),
        ("args: ['${{ d }}'], sample: {count: 2, ranges: {d: {uniform: [0.0, 1.0]}}}", 0),
        ("args: ['${{ d }}'], sweep: {d: ['0.0', 0.1]}", 0),
        ("retries: '${{ d }}', sweep: {d: [0.0, 1.0]}", 0),
    ],
)
def test_a_swept_whole_fraction_gets_a_warning_where_it_becomes_text(tmp_path, keys, warnings):
    stack = plan_file(tmp_path, f"config:\n  target: {{kind: local}}\n  runs:\n    a: {{command: [echo], {keys}}}\n")
    assert ["Pulumi reads 0.0 as 0" in problem.message for problem in stack.problems] == [True] * warnings


def test_only_params_get_their_order_back():
    run = {"params": {"z": [STAGES], "a": "${{ s }}"}, "env": {"Z": "", "A": ""}, "sweep": {"s": [STAGES], "b": [1]}}
    written = {"defaults": {"params": STAGES}, "runs": {"a": run}}
    given = as_pulumi_passes(written)
    given["runs"]["from elsewhere"] = {"params": {"a": 1}}
    config = with_params_as_written(given, written)
    ordered = config["runs"]["a"]
    assert config == given and json.dumps(ordered["params"]) == json.dumps(run["params"])
    assert list(config["defaults"]["params"]) == list(ordered["sweep"]["s"][0]) == list(STAGES)
    assert (list(ordered["env"]), list(ordered["sweep"])) == (["A", "Z"], ["b", "s"])


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_order_is_sent_and_makes_no_other_run(tmp_path, kind):
    run = {"function": "lab:train", "params": {"stages": STAGES}}
    new, old = (definition_of(*plan_run(tmp_path, kind, each)) for each in (run, as_pulumi_passes(run)))
    assert json.dumps(STAGES) in new.request
    assert (new.fingerprint, new.scheduling) == (old.fingerprint, old.scheduling)
