"""A namespace of its own on the cluster that TEST_KUBECONFIG names."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from tests.harness.bed import Bed
from tests.harness.names import namespace_suffix
from tests.harness.waiting import eventually

ROLE = Path(__file__).parents[2] / "docs" / "role.yaml"
VOLCANO_WIDE = ("queues.scheduling.volcano.sh", "priorityclasses")


def needed(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def link_provider(folder, version=None):
    """Installs pulumi-kubernetes' plugin for a test: the one that the test bed built, or else the user's."""
    name = f"resource-kubernetes-v{version or metadata.version('pulumi-kubernetes')}"
    installed = Path(os.environ.get("PULUMI_HOME", Path.home() / ".pulumi"), "plugins", name)
    plugin = folder / "pulumi-home" / "plugins" / name
    if plugin.exists():
        return
    plugin.mkdir(parents=True)
    program = os.environ.get("TEST_KUBERNETES_PROVIDER") or installed / "pulumi-resource-kubernetes"
    (plugin / "pulumi-resource-kubernetes").symlink_to(program)


class KubeflowBed(Bed):
    kind = "kubeflow"
    job_kind = "trainjobs"
    namespaced = ("trainjobs", "trainingruntimes", "localqueues")
    cluster_wide = ("clusterqueues", "resourceflavors", "topologies", "workloadpriorityclasses", *VOLCANO_WIDE)
    shortest_time_limit = "5s"
    remembers_forgotten_jobs = False

    def __init__(self, folder):
        super().__init__(folder)
        self.shared_on_nodes = "/shared"
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(self.kubectl("config", "view", "--flatten", "--minify"))
        self.environment = {"KUBECONFIG": str(self.kubeconfig)}
        self.kubectl("create", "namespace", self.namespace)
        eventually(lambda: self.get("serviceaccounts"), "the namespace's service account")
        link_provider(folder)

    @property
    def server(self):
        return yaml.safe_load(self.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]

    def kubectl(self, *words, stdin=None):
        command = ["kubectl", "--kubeconfig", os.environ["TEST_KUBECONFIG"], "--namespace", self.namespace, *words]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output", "json"))["items"]

    def create(self, kind, name, api="v1", **fields):
        document = {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "-f", "-", stdin=json.dumps(document))

    def member(self, role=ROLE):
        """A kubeconfig of a user who has only that role."""
        self.kubectl("apply", "--filename", str(role))
        self.kubectl("create", "serviceaccount", "ada")
        self.kubectl("create", "rolebinding", "ada", "--role=trainstack-user", f"--serviceaccount={self.namespace}:ada")
        theirs = yaml.safe_load(self.kubeconfig.read_text())
        theirs["users"][0]["user"] = {"token": self.kubectl("create", "token", "ada").strip()}
        return theirs

    @contextlib.contextmanager
    def disk(self):
        """A volume of the storage class that has the namespace's name. It is the folder `shared`."""
        self.shared.chmod(0o777)
        offered = {"capacity": {"storage": "4Gi"}, "accessModes": ["ReadWriteMany"], "storageClassName": self.namespace}
        self.create("PersistentVolume", self.namespace, spec=offered | {"hostPath": {"path": str(self.shared)}})
        try:
            yield {"kind": "pvc", "size": "1Gi", "mount": "/shared", "kubernetes": {"storage_class": self.namespace}}
        finally:
            self.kubectl("delete", "persistentvolume", self.namespace, "--wait=false")

    def config(self):
        return {
            "target": {"kind": self.kind, "namespace": self.namespace},
            "storage": {"shared": {"kind": "host", "path": str(self.shared), "mount": self.shared_on_nodes}},
            "defaults": {"image": os.environ["TEST_IMAGE"], "mounts": ["shared"], "cpus_per_node": 0.05},
        }

    def hidden_gpus(self, number):
        node = {"name": "node", "resources": {"limits": {"nvidia.com/gpu": number}}}
        return {"kubernetes": {"pod_patch": {"containers": [node]}}}

    def is_lost_with_the_reply(self, resource):
        return resource["type"].endswith(("Job", ":Wait"))

    def own_cluster_wide(self):
        suffix = namespace_suffix(self.namespace)
        found = self.get(",".join(self.cluster_wide), "--selector", "trainstack/stack")
        return [each for each in found if each["metadata"]["labels"]["trainstack/stack"].endswith(suffix)]

    def objects(self):
        found = self.get(
            ",".join([*self.namespaced, "pods", "configmaps", "secrets"]), "--selector", "trainstack/stack"
        )
        return sorted(f"{each['kind']}/{each['metadata']['name']}" for each in found + self.own_cluster_wide())

    def submissions(self):
        return {each["metadata"]["uid"] for each in self.get(f"{self.job_kind},pods")}

    def is_code_archive(self, name):
        return name.startswith("ConfigMap/") and "code" in name

    def has_job(self):
        return bool(self.get(self.job_kind))

    def forget(self):
        self.kubectl("delete", self.job_kind, "--all")
        eventually(lambda: not self.get("pods"), "the pods to go")

    vanish = forget

    def preempt(self):
        name = eventually(lambda: self.get("pods", "--field-selector", "status.phase=Running"))[-1]["metadata"]["name"]
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        self.kubectl(
            "create", "--raw", f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction", "-f", "-", stdin=eviction
        )

    @contextlib.contextmanager
    def unreachable(self):
        """Points the kubeconfig at a loopback port that we hold, and on which nothing listens."""
        working = self.kubeconfig.read_text()
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            broken = yaml.safe_load(working)
            broken["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{deaf.getsockname()[1]}"
            self.kubeconfig.write_text(json.dumps(broken))
            try:
                yield
            finally:
                self.kubeconfig.write_text(working)

    def close(self):
        self.kubectl("delete", ",".join(self.namespaced), "--all", "--wait=false")
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")
        if left := [
            f"{each['kind']}.{each['apiVersion'].split('/')[0]}/{each['metadata']['name']}"
            for each in self.own_cluster_wide()
        ]:
            self.kubectl("delete", *left, "--wait=false", "--ignore-not-found")


class VolcanoBed(KubeflowBed):
    kind = "volcano"
    job_kind = "jobs.batch.volcano.sh"
    namespaced = (job_kind,)
    cluster_wide = VOLCANO_WIDE
