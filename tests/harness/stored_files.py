"""Stores the files that trainstack wrote without this machine's names, and restores them in another folder."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from tests.harness.names import digest

_SUFFIX = ".in"
"""Added to every stored file, so that no formatter touches code whose digest is in the state."""
_BINARY = (".gz", ".zip")
_DECLARED_ORDER = ("train/lr=0.1", "train/lr=0.01", "unlucky", "evaluate")
_CLUSTER_SCHEDULING = ("kubernetes", "gpu_nodes", "scheduler", "flavors")
_SITE_KEY = r'"(local|slurm|kubeflow|volcano|volcengine|airflow)-[0-9a-f]{8}"'


def store(folder, patterns, destination, replacements):
    """`replacements` maps text that is particular to this machine, such as a server's address, to its placeholder."""
    outputs = [str(records.parent) for records in folder.glob("shared/**/records")]
    # A note on a job has a digest of the run's output folder.
    digests = {digest(output)[:8]: f"@DIGEST({output})@" for output in outputs}
    replacements = replacements | digests | {str(folder): "@FOLDER@"}
    for path in (path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
        stored = destination / f"{path.relative_to(folder)}{_SUFFIX}"
        stored.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in _BINARY:
            stored.write_bytes(path.read_bytes())
        else:
            stored.write_text(_with_placeholders(path.read_text(), replacements))


def _with_placeholders(text, replacements):
    # Pulumi notes which line of which file declared a resource.
    text = re.sub(r'("sourcePosition": ")[^"#]*/', r"\1project:///", text)
    for particular, placeholder in replacements.items():
        text = text.replace(particular, placeholder)
    text = re.sub(_SITE_KEY, r'"\1-@SITE@"', text)
    text = re.sub(r'"runs": "[0-9a-f]{12}"', '"runs": "@RUNS@"', text)
    text = re.sub(rf'(?<=["(]){re.escape(socket.gethostname())}(?=[")\\])', "@HOST@", text)
    for path in (sys.prefix, str(Path(__file__).parents[2]), f"{Path.home()}/"):
        assert path not in text, f"{path} would be in the fixture"
    return text


def restore(fixture, folder, server=""):
    """`server` is the address of the scheduler's API."""
    for stored in fixture.rglob(f"*{_SUFFIX}"):
        path, content = folder / stored.relative_to(fixture).with_suffix(""), stored.read_bytes()
        if path.suffix not in _BINARY:
            content = _without_placeholders(content.decode(), folder, server).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if content.startswith(b"#!"):
            path.chmod(0o755)


def _without_placeholders(text, folder, server):
    text = text.replace("@FOLDER@", str(folder)).replace("@HOST@", socket.gethostname()).replace("@SERVER@", server)
    text = re.sub(r"@DIGEST\((.*?)\)@", lambda found: digest(found[1])[:8], text)
    text = text.replace("@RUNS@", _runs_digest(json.loads(text))) if "@RUNS@" in text else text
    return text.replace("@SITE@", _site_digest(json.loads(text))) if "@SITE@" in text else text


def _site_digest(state):
    """The ledger's key for a site is a digest of the site's settings, which include folders and addresses."""
    (ledger,) = (each for each in state["checkpoint"]["latest"]["resources"] if each["type"].endswith(":Ledger"))
    (entry,) = ledger["inputs"]["sites"].values()
    if "parse_seconds" in entry["site"]:  # It was hashed as a float, and Pulumi's state drops the `.0`.
        entry["site"]["parse_seconds"] = float(entry["site"]["parse_seconds"])
    return digest(entry)[:8]


def _runs_digest(state):
    """On Kubernetes the Launcher has a digest of every run's scheduling, which includes the folder that it mounts.

    This is format 1's rule, and must not follow the product's.
    """
    runs = {
        each["inputs"]["run"]: each["inputs"]
        for each in state["checkpoint"]["latest"]["resources"]
        if each["type"].endswith(":Run")
    }
    versions = []
    for run in map(runs.get, _DECLARED_ORDER):
        of_cluster = {key: value for key, value in run["scheduling"].items() if key in _CLUSTER_SCHEDULING}
        own = {key: value for key, value in run["scheduling"].items() if key not in _CLUSTER_SCHEDULING}
        versions.append([f"{run['name']}-{run['fingerprint'][:8]}", own, of_cluster])
    return digest(versions)[:12]


def train(options, folder):
    """The loss at each step that the built-in trainer takes in the folder."""
    # PyTorch writes the checkpoint's path into it, so on Linux the folder goes by a name that is the same everywhere.
    output = "/proc/self/cwd" if sys.platform == "linux" else str(folder)
    words = [sys.executable, "-m", "trainstack_trainer", json.dumps(options | {"device": "cpu"})]
    environment = os.environ | {"TRAINSTACK_OUTPUT": output, "OMP_NUM_THREADS": "1"}
    subprocess.run(words, cwd=folder, env=environment, check=True)
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {str(line["step"]): line["loss"] for line in lines if "loss" in line}
