"""Previews the example stacks in a copy of the project, with every address pointing at a closed port of our own."""

import json
import os
import shutil
import socket
from pathlib import Path

import yaml

from tests.harness.project import Project, isolated_environment
from trainstack.planning.stack_file import Project as Files

REPOSITORY = Path(__file__).parents[2]
_CONFIGS = {
    name: Files.find(REPOSITORY).read(name)[0]
    for path in sorted(REPOSITORY.glob("stacks/Pulumi.*.yaml"))
    if (name := path.name.split(".")[1]) != "dev"  # That is `make run`'s own copy.
}
_KINDS = {name: config.get("target", {}).get("kind") for name, config in _CONFIGS.items()}
ON_KUBERNETES = [name for name, kind in _KINDS.items() if kind in ("kubeflow", "volcano")]
ON_THIS_MACHINE = [name for name, kind in _KINDS.items() if kind in (None, "local")]
ELSEWHERE = [name for name in _KINDS if name not in ON_KUBERNETES + ON_THIS_MACHINE]


def preview_example(name, folder):
    """It must pass, and plan all that the file declares."""
    project = Project(folder / "project", isolated_environment(folder), None, name)
    for part in ("stacks", "examples"):
        shutil.copytree(REPOSITORY / part, project.path / part)
    shutil.copy(REPOSITORY / "Pulumi.yaml", project.path)
    _create_stack(project)
    _stand_in_for_slurm(project, folder / "bin")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        _point_at(project, f"127.0.0.1:{closed.getsockname()[1]}")
        steps = json.loads(project.pulumi("preview", "--json", stderr=None))["steps"]
    declared = {key for section in ("runs", "queues", "storage") for key in _CONFIGS[name].get(section, {})}
    assert declared <= {step["urn"].rpartition("::")[2] for step in steps if step["op"] == "create"}
    return {step["newState"]["type"] for step in steps}


def _create_stack(project):
    """What `pulumi stack init` leaves in the backend, without the half second that it spends on a key."""
    name = Files.find(project.path).name
    (stacks := project.path / ".pulumi" / "stacks" / name).mkdir(parents=True)
    (project.path / ".pulumi" / "meta.yaml").write_text("version: 1\n")
    state = {"version": 3, "checkpoint": {"stack": f"organization/{name}/{project.stack}"}}
    (stacks / f"{project.stack}.json").write_text(json.dumps(state))


def _stand_in_for_slurm(project, tools):
    """One that has no jobs and no limits. The machine's own commands would look for a real cluster."""
    tools.mkdir()
    for command in ("sbatch", "squeue", "sacct", "sacctmgr", "scontrol"):
        (tools / command).symlink_to(shutil.which("true"))
    project.environment["PATH"] = f"{tools}{os.pathsep}{project.environment['PATH']}"


def _point_at(project, address):
    document = yaml.safe_load(project.stack_file.read_text())
    target = document["config"].get("target", {})
    assert not {"host", "kubeconfig", "code_store"} & target.keys(), "point this at the closed port too"
    moved = {
        "airflow": {"url": f"http://{address}", "dags_folder": str(project.path / "dags")},
        "volcengine": {"endpoint": f"http://{address}"},
    }
    if target.get("kind") in moved:
        target |= moved[target["kind"]]
        project.stack_file.write_text(json.dumps(document))
    kubeconfig = {
        "clusters": [{"name": "none", "cluster": {"server": f"https://{address}"}}],
        "contexts": [{"name": "none", "context": {"cluster": "none", "user": "none"}}],
        "users": [{"name": "none", "user": {"token": "none"}}],
        "current-context": "none",
    }
    (project.path / "kubeconfig").write_text(json.dumps(kubeconfig))
    project.environment["KUBECONFIG"] = str(project.path / "kubeconfig")
