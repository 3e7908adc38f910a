"""A program that makes its cluster and trains on it, so that the target's settings are Outputs."""

import os
from importlib import metadata

import pytest
import yaml

pytestmark = pytest.mark.targets("kubeflow")

PROGRAM = """
import pathlib, pulumi
from trainstack import Queue, Storage, TrainingRun

# It stands for a cluster: a resource whose outputs a first preview does not know.
options = pulumi.ResourceOptions(version={version!r})
provider = pulumi.ProviderResource("kubernetes", "own", {{"kubeconfig": {kubeconfig!r}}}, options)
cluster = pulumi.CustomResource(
    "kubernetes:core/v1:ConfigMap",
    "cluster",
    {{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {{"name": "cluster", "namespace": {namespace!r}}}}},
    pulumi.ResourceOptions(provider=provider),
)
target = {{
    "kind": "kubeflow",
    "namespace": cluster.id.apply(lambda id: id.partition("/")[0]),
    "kubeconfig": pulumi.Output.secret(cluster.id.apply(lambda _: pathlib.Path({kubeconfig!r}).read_text())),
}}
queue = Queue("q", gpus=1, target=target)
shared = Storage("shared", kind="host", path={shared!r}, mount="/shared", target=target)
keys = dict(code="src", script="probe.py", launcher="direct", image={image!r}, cpus_per_node=0.05, mounts=[shared])
secrets = {{"PROBE_TOKEN": "abcdef"}}
first = TrainingRun("a", args=["/shared", "a"], queue=queue, gpus=1, priority=2, secrets=secrets, **keys)
TrainingRun("b", args=["/shared", "b"], after=[first], wait="completed", **keys)
"""


def test_a_secret_kubeconfig_and_a_namespace_that_are_outputs(project, bed, tmp_path):
    values = {"kubeconfig": str(bed.kubeconfig), "namespace": bed.namespace, "shared": str(bed.shared)}
    values |= {"image": os.environ["TEST_IMAGE"], "version": metadata.version("pulumi-kubernetes")}
    project.write_program(PROGRAM.format(**values))
    project.environment["KUBECONFIG"] = os.devnull
    project.finish("a")
    project.finish("b")

    printed = project.preview("--diff") + project.up("--diff")
    assert project.starts("a")[0]["token"] == "fedcba" and len(project.starts("b")) == 1
    assert project.outputs()["runs"]["b"]["metrics"]["loss"] == 0.25
    assert {run["state"] for run in project.status().values()} == {"completed"}
    project.assert_no_changes()

    (credential,) = [
        value
        for key, value in yaml.safe_load(bed.kubeconfig.read_text())["users"][0]["user"].items()
        if key in ("token", "client-key-data")
    ]
    assert credential not in printed + bed.kubectl("get", "configmaps,trainjobs", "--output", "json")
    files = [path for path in tmp_path.rglob("*") if path.is_file() and not path.is_symlink()]
    assert [path for path in files if credential.encode() in path.read_bytes()] == [bed.kubeconfig]

    project.destroy()
    assert bed.objects() == []
