"""Any text is a name, on every target."""

import ast
import json
import re
import subprocess
import unicodedata

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.stacks import NAMES, SETTINGS, errors, plan, render
from trainstack.common.names import Scope, folder_name, resource_name

LABEL = r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "Mes expériences" / "my cöde").mkdir(parents=True)
    (tmp_path / "Mes expériences" / "my cöde" / "训练 1.py").write_text("")
    return tmp_path / "Mes expériences"


def every_name(root, kind):
    place = {"kind": "host", "path": "my cöde"}
    if kind in ("kubeflow", "volcano", "volcengine"):
        place = {"kind": "nfs", "server": "files", "path": "/é a", "mount": "/é a"}
    run = {"code": "my cöde", "script": "训练 1.py", "image": "a:1", "gpus": 1, "gpu_type": "a100"}
    config = {
        "target": {"kind": kind, "owner": "Zoë O'Neil", **SETTINGS[kind]},
        "queues": {name: {"gpus": 8, "gpu_type": "A100"} for name in NAMES},
        "storage": dict.fromkeys(NAMES, place),
        "runs": {
            name: run | {"queue": name, "mounts": [name], "args": [f"${{{{ storage.{name} }}}}"]} for name in NAMES
        },
    }
    return plan(root, config, stack="Big_Stack.v2")


def check_kubernetes(text):
    objects = list(yaml.load_all(text, yaml.CSafeLoader))
    for kind in ({"TrainJob", "Job"}, {"LocalQueue", "Queue"}, {"PersistentVolumeClaim"}):
        assert sum(each["kind"] in kind for each in objects) in (
            len(NAMES),
            0 if "PersistentVolumeClaim" in kind else None,
        )
    for each in objects:
        longest = 253 if each["kind"] == "ConfigMap" else 46 if each["kind"].endswith("Job") else 63
        assert re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", name := each["metadata"]["name"]) and len(name) <= longest
        assert all(re.fullmatch(LABEL, value) or value.isalnum() for value in each["metadata"]["labels"].values())
    return [json.loads(each["data"]["manifest.json"])["run"] for each in objects if "data" in each]


@pytest.mark.parametrize("kind", SETTINGS)
def test_every_name_is_valid_and_its_own(root, kind):
    stack = every_name(root, kind)
    text, runs = render(stack), stack.runs.values()
    for section in (stack.queues, stack.storage, stack.runs):
        assert len({each.name for each in section.values() if re.fullmatch(LABEL, each.name)}) == len(NAMES)
    folders = {run.output.rpartition("/")[2] for run in runs}
    assert len({each for each in folders if re.fullmatch(r"[a-z0-9][a-z0-9._+-]{0,80}", each)}) == len(NAMES)
    if kind in ("kubeflow", "volcano"):
        assert check_kubernetes(text) == NAMES
    elif kind == "slurm":
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        assert re.findall(r"^#SBATCH --qos=(.*)", text, re.M) == [run.queue.name for run in runs]
    elif kind == "airflow":
        constants = {node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)}
        assert {run.queue.name for run in runs} <= constants
    else:
        sent = [each["manifest"] for each in json.loads(text)["runs"].values()]
        assert [(each["run"], each["args"]) for each in sent] == [(run.key, [run.mounts[0].mount]) for run in runs]


@given(st.text("aAéÉe\u0301ß\u017fﬁİ训 :%._-", min_size=1), st.sampled_from(["", "x" * 70]))
def test_names_that_differ_only_in_case_or_encoding_stay_apart(tmp_path_factory, text, prefix):
    forms = {text, text.upper(), text.lower(), *(unicodedata.normalize(form, text) for form in ("NFC", "NFD", "NFKC"))}
    scope = Scope("p", "s", tmp_path_factory.getbasetemp())
    for derive in (folder_name, lambda name: scope.name(None, name)):
        assert len({unicodedata.normalize("NFKC", derive(prefix + form)).casefold() for form in forms}) == len(forms)
    in_urns = {resource_name(form) for form in forms}
    assert len(in_urns) == len(forms) and all(f"a::{name}::b".split("::") == ["a", name, "b"] for name in in_urns)


@pytest.mark.parametrize(
    ("section", "keys"), [("runs", {"module": "a"}), ("queues", {}), ("storage", {"kind": "host", "path": "."})]
)
def test_two_names_with_the_same_hash_are_refused(tmp_path, section, keys):
    first, second = (f"a-long-name-that-is-cut-short-{number}" for number in (92174, 110207))
    (error,) = errors(plan(tmp_path, {section: {first: keys, second: keys}}))
    assert f"`{second}` and `{first}` are both shortened to" in error
