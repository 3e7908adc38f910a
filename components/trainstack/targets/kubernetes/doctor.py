"""The checks that every target on Kubernetes has."""

import json
import os
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from trainstack.common.checks import Caution, Check, libraries
from trainstack.common.errors import TrainstackError
from trainstack.targets.kubernetes.api import Forbidden, path_of
from trainstack.targets.kubernetes.names import VOLCANO_SCHEDULING
from trainstack.targets.kubernetes.scheduler import CONFIG_MAPS, PODS, SECRETS, Kind, KubernetesScheduler

_PLUGIN = "pulumi-resource-kubernetes"


def cluster_checks(client: KubernetesScheduler, *own_libraries: str) -> Iterator[Check]:
    needed = ("kubernetes", "pulumi-kubernetes", *own_libraries)
    yield Check("libraries", lambda: libraries("This target", client.connection.kind, *needed))
    yield Check("plugin", _plugin, needs=("libraries",))
    yield Check("scheduler", lambda: _server(client), needs=("libraries",))
    yield Check("namespace", lambda: _namespace(client), needs=("scheduler",))
    yield Check("rights", lambda: _rights(client), needs=("scheduler",))


def volcano_serves(client: KubernetesScheduler, *api_versions: str) -> str:
    """Checks that Volcano is installed. No API tells which release it is."""
    wanted = (VOLCANO_SCHEDULING, *api_versions)
    if not all(client.api.get(f"/apis/{each}") for each in wanted):
        raise TrainstackError("Volcano is not installed on this cluster. Install 1.14 or later.")
    return f"it serves {' and '.join(wanted)}"


def _plugin() -> str:
    version = metadata.version("pulumi-kubernetes")
    plugins = Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi", "plugins")
    if found := shutil.which(_PLUGIN) or shutil.which(_PLUGIN, path=plugins / f"resource-kubernetes-v{version}"):
        return found
    fix = f"Run `pulumi plugin install resource kubernetes {version}`."
    if os.environ.get("PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION", "").lower() in ("1", "true"):
        raise TrainstackError(f"Pulumi's Kubernetes provider is not installed, and downloads are turned off. {fix}")
    raise Caution(f"Pulumi's Kubernetes provider is not installed, so the first preview downloads it. {fix}")


def _server(client: KubernetesScheduler) -> str:
    client.prepare()
    return f"Kubernetes {client.api.get('/version').get('gitVersion', '')} at {client.origin()}"


def _namespace(client: KubernetesScheduler) -> str:
    try:
        found = client.api.get(path_of("v1", "namespaces", name=client.namespace))
    except Forbidden:
        return f"{client.namespace}, whose own object you may not read"
    if not found:
        raise TrainstackError(f"There is no namespace {client.namespace}. Create it, or mend `target.namespace`.")
    return str(client.namespace)


def _rights(client: KubernetesScheduler) -> str:
    written = (*client.job_kinds, CONFIG_MAPS, SECRETS)
    wanted = [(verb, kind) for kind in written for verb in ("list", "create", "patch", "delete")] + [("list", PODS)]
    if denied := [f"{verb} {kind[1]}" for verb, kind in wanted if not _may(client, verb, kind)]:
        fix = "Ask for the Role in trainstack's docs/role.yaml."
        raise TrainstackError(f"In namespace {client.namespace} you may not: {', '.join(denied)}. {fix}")
    return f"you may manage {', '.join(plural for _, plural in written)}"


def _may(client: KubernetesScheduler, verb: str, kind: Kind) -> bool:
    about = {"namespace": client.namespace, "verb": verb, "group": kind[0].rpartition("/")[0], "resource": kind[1]}
    path = path_of("authorization.k8s.io/v1", "selfsubjectaccessreviews")
    reply = client.api.read("POST", path, {"spec": {"resourceAttributes": about}})
    return bool(json.loads(reply or b"{}").get("status", {}).get("allowed"))
