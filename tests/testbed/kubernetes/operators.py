"""Installs the CRDs (`define`), and runs JobSet, Kubeflow Trainer and Kueue as plain processes (`start`).

Each has only the rights of the roles that its release ships.

usage: operators.py define|start WORK KUEUE TRAINER JOBSET VOLCANO    (the last four are folders in the cache)
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import yaml

# The other webhooks are for kinds that these controllers do not manage here.
KUEUE_HOOKS = ("clusterqueue", "resourceflavor", "cohort", "workload", "trainjob")
PORTS = {"jobset": 9441, "trainer": 9442, "kueue": 9443}
REVIVE = Path(__file__).resolve().parent.parent / "revive.sh"
HEALTH = 100  # A controller's health port is this far above its webhook's.


def read(*paths):
    return [document for path in paths for document in yaml.load_all(path.read_text(), yaml.CSafeLoader) if document]


def create(*documents):
    text = "".join(map(json.dumps, documents))
    subprocess.run(["kubectl", "create", "-f", "-"], input=text, text=True, check=True, stdout=subprocess.DEVNULL)


def define(kueue, trainer, jobset, volcano):
    create(
        *read(
            *kueue.glob("source/config/components/crd/bases/*.yaml"),
            *jobset.glob("source/config/components/crd/bases/*.yaml"),
            *trainer.glob("source/manifests/base/crds/trainer*.yaml"),
            *volcano.glob("crds/*.yaml"),
        )
    )
    wait = ["kubectl", "wait", "--for", "condition=Established", "--timeout", "120s", "crd", "--all"]
    subprocess.run(wait, check=True, stdout=subprocess.DEVNULL)


def log_in(work, name, role_files):
    """Makes a service account that is bound to the shipped roles, and returns the path of its kubeconfig."""
    namespace, rbac = f"{name}-system", "rbac.authorization.k8s.io"
    account = {"name": name, "namespace": namespace}
    documents = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
    ]
    for role in read(*role_files):
        kind, named = role["kind"], {"name": f"{name}-{role['metadata']['name']}"}
        metadata = named | ({"namespace": namespace} if kind == "Role" else {})
        binding = {
            "roleRef": named | {"apiGroup": rbac, "kind": kind},
            "subjects": [account | {"kind": "ServiceAccount"}],
        }
        documents += [role | {"metadata": metadata}]
        documents += [{"apiVersion": f"{rbac}/v1", "kind": f"{kind}Binding", "metadata": metadata, **binding}]
    create(*documents)
    command = ["kubectl", "create", "token", name, "--namespace", namespace, "--duration", "720h"]
    (kubeconfig,) = read(work / "kubeconfig")
    kubeconfig["users"][0]["user"] = {"token": subprocess.check_output(command, text=True).strip()}
    (path := work / f"{name}.kubeconfig").write_text(json.dumps(kubeconfig))
    return path


def launch(work, name, role_files, command, api_version, settings):
    config = {
        "apiVersion": api_version,
        "kind": "Configuration",
        "webhook": {"host": "127.0.0.1", "port": PORTS[name]} | settings.pop("webhook", {}),
        "health": {"healthProbeBindAddress": f"127.0.0.1:{PORTS[name] + HEALTH}"},
        "metrics": {"bindAddress": "0"},
        "clientConnection": {"qps": 500, "burst": 1000},
    }
    (work / f"{name}.json").write_text(json.dumps(config | settings))
    with (work / f"log/{name}.log").open("w") as log:
        return subprocess.Popen(
            [REVIVE, *command, "--config", work / f"{name}.json"],
            # JobSet and Trainer look for their certificate in TMPDIR.
            env=os.environ | {"TMPDIR": str(work), "KUBECONFIG": str(log_in(work, name, role_files))},
            stdout=log,
            stderr=log,
        )


def await_ready(name, process):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{PORTS[name] + HEALTH}/readyz", timeout=2).close()
            return
        except OSError:
            time.sleep(0.1)
    sys.exit(f"{name} did not start: see {name}.log")


def webhooks(work, name, manifest, keep):
    """A controller's webhooks, pointed at loopback, under names that do not collide with the other controllers'."""
    ca = base64.b64encode((work / "pki/ca.crt").read_bytes()).decode()
    for config in read(manifest):
        config["metadata"] = {"name": f"{name}-{config['metadata']['name']}"}
        config["webhooks"] = [hook for hook in config["webhooks"] if keep(hook["name"].split(".")[0][1:])]
        for hook in config["webhooks"]:
            path = hook["clientConfig"]["service"]["path"]
            hook["clientConfig"] = {"url": f"https://127.0.0.1:{PORTS[name]}{path}", "caBundle": ca}
        yield config


def trainer_version(trainer):
    """The ConfigMap in which an installed Trainer tells every user its version."""
    manifests = trainer / "source/manifests"
    (overlay,) = read(manifests / "overlays/manager/kustomization.yaml")
    namespace, name = "kubeflow-system", "kubeflow-trainer-public"
    (literals,) = (generator["literals"] for generator in overlay["configMapGenerator"] if generator["name"] == name)
    data = dict(literal.split("=") for literal in literals)
    yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
    yield {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace}, "data": data}
    for document in read(*manifests.glob("base/rbac/public_configmap_role*.yaml")):
        document["metadata"]["namespace"] = namespace
        yield document


def start(work, kueue, trainer, jobset):
    certificates = work / "k8s-webhook-server/serving-certs"
    for folder in (certificates, work / "etc/kueue/metrics/certs"):
        folder.mkdir(mode=0o700, parents=True)
        shutil.copy(work / "pki/node.crt", folder / "tls.crt")
        shutil.copy(work / "pki/node.key", folder / "tls.key")

    # Kueue reads its metrics certificate from a fixed path under /etc, even with metrics off.
    overlay = f'mount -t overlay overlay -o lowerdir={work}/etc:/etc /etc && exec "$@"'
    with_own_etc = ["unshare", "--mount", "sh", "-c", overlay, "sh"]
    alone = {"internalCertManagement": {"enable": False}, "leaderElection": {"leaderElect": False}}
    controllers = {
        "jobset": ([jobset / "bin/jobset"], "config.jobset.x-k8s.io/v1alpha1", alone),
        "trainer": (
            [trainer / "bin/trainer"],
            "config.trainer.kubeflow.org/v1alpha1",
            {"certManagement": {"enable": False}},
        ),
        "kueue": (
            [*with_own_etc, kueue / "bin/kueue", "--feature-gates=VisibilityOnDemand=false"],
            "config.kueue.x-k8s.io/v1beta2",
            {
                **alone,
                "webhook": {"certDir": str(certificates)},
                "integrations": {"frameworks": ["trainer.kubeflow.org/trainjob"]},
            },
        ),
    }
    roles = {
        "jobset": [jobset / "source/config/components/rbac/role.yaml"],
        "trainer": [trainer / "source/manifests/base/rbac/role.yaml"],
        "kueue": [kueue / f"source/config/components/rbac/{file}.yaml" for file in ("role", "manager_secrets_role")],
    }
    processes = {name: launch(work, name, roles[name], *controller) for name, controller in controllers.items()}
    for name, process in processes.items():
        await_ready(name, process)

    manifest = "source/config/components/webhook/manifests.yaml"
    create(
        *webhooks(work, "jobset", jobset / manifest, lambda kind: kind == "jobset"),
        *webhooks(work, "trainer", trainer / "source/manifests/base/webhook/manifests.yaml", lambda kind: True),
        *webhooks(work, "kueue", kueue / manifest, lambda kind: kind in KUEUE_HOOKS),
        *read(trainer / "source/manifests/base/runtimes/torch_distributed.yaml"),
        *read(trainer / "source/manifests/base/runtimes/jax_distributed.yaml"),
        *trainer_version(trainer),
    )


if __name__ == "__main__":
    work, kueue, trainer, jobset, volcano = map(Path, sys.argv[2:])
    if sys.argv[1] == "define":
        define(kueue, trainer, jobset, volcano)
    else:
        start(work, kueue, trainer, jobset)
