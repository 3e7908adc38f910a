"""Checks that Trainer and Kueue fit each other and us, and that a run fits a queue that is not the stack's own."""

import math
from decimal import Decimal

from trainstack.errors import TrainstackError, suggest
from trainstack.kubernetes.api import path_of
from trainstack.kubernetes.client import KubernetesClient
from trainstack.kubernetes.names import Object, parse_quantity
from trainstack.kubernetes.preflight import Warn, amount, if_allowed, pod_requests
from trainstack.targets.kubeflow.trainjob import KUEUE, TRAINER

_checked: dict[tuple[str, str], str] = {}
# Neither API's version changes with its fields, and anyone may read a schema. So a field tells the release.
_RELEASES = {
    TRAINER: ("Kubeflow Trainer", "2.2", b'"runtimePatches"', "Earlier releases have other fields."),
    KUEUE: ("Kueue", "0.17", b'"preemptionGates"', "An earlier one admits a job of Trainer 2.2 and never starts it."),
}


def check_release(client: KubernetesClient, api_version: str) -> None:
    key = (client.origin(), api_version)
    if key not in _checked:
        name, oldest, field, why = _RELEASES[api_version]
        schema = client.api.read("GET", f"/openapi/v3/apis/{api_version}")
        if schema is None and not client.api.get(f"/apis/{api_version.partition('/')[0]}"):
            _checked[key] = f"{name} is not installed on this cluster. Install {oldest} or later."
        else:
            _checked[key] = (
                "" if field in (schema or b"") else f"This cluster's {name} is older than {oldest}. {why} Upgrade it."
            )
    if _checked[key]:
        raise TrainstackError(_checked[key])


def check_references(client: KubernetesClient, request: Object, warn: Warn) -> None:
    if runtime := request["runtime"]:
        namespace = client.namespace if runtime["kind"] == "TrainingRuntime" else None
        with if_allowed(f"that the runtime {runtime['name']} is there", warn):
            _require(
                client, path_of(TRAINER, f"{runtime['kind'].lower()}s", namespace), runtime["kind"], runtime["name"]
            )
    if priority := request["existing_priority"]:
        with if_allowed(f"that the priority class {priority} is there", warn):
            _require(client, path_of(KUEUE, "workloadpriorityclasses"), "WorkloadPriorityClass", priority)
    if queue := request["existing_queue"]:
        with if_allowed(f"that the run fits the quota behind queue {queue}", warn):
            local = _require(client, client.path((KUEUE, "localqueues")), "LocalQueue", queue)
            shared = _require(client, path_of(KUEUE, "clusterqueues"), "ClusterQueue", local["spec"]["clusterQueue"])
            _check_fit(client, request, queue, shared)


def _require(client: KubernetesClient, path: str, kind: str, name: str) -> Object:
    if found := client.api.get(f"{path}/{name}"):
        return found
    names = [each["metadata"]["name"] for each in client.api.items(path)]
    raise TrainstackError(f"There is no {kind} {name}. {suggest(name, names, 'ones that exist')}")


def _quotas(queue: Object) -> list[tuple[str, Object]]:
    groups = queue["spec"].get("resourceGroups", [])
    return [(flavor["name"], each) for group in groups for flavor in group["flavors"] for each in flavor["resources"]]


def _check_fit(client: KubernetesClient, request: Object, name: str, queue: Object) -> None:
    nodes = request["manifest"]["nodes"]
    for resource, each in pod_requests(request["pod"]).items():
        offers = [
            _capacity(client, queue, flavor, quota) for flavor, quota in _quotas(queue) if quota["name"] == resource
        ]
        if each and nodes * each > max(offers, default=0):
            held = f"can hold {amount(resource, max(offers))}" if offers else f"does not cover {resource}"
            needs = f"The run needs {amount(resource, nodes * each)} ({nodes} x {amount('', each).strip()})"
            raise TrainstackError(
                f"{needs} and could never start: queue {name} {held}. Ask for less, or for more quota."
            )


def _capacity(client: KubernetesClient, queue: Object, flavor: str, quota: Object) -> Decimal:
    own, cohort = parse_quantity(quota["nominalQuota"]), queue["spec"].get("cohortName")
    if not cohort:
        return own
    lent = Decimal(math.inf)  # A Cohort object may have quota and a parent of its own.
    if not client.api.get(path_of(KUEUE, "cohorts", name=cohort)):
        lent = Decimal()
        for other in client.api.items(path_of(KUEUE, "clusterqueues")):
            if other["spec"].get("cohortName") == cohort and other["metadata"]["name"] != queue["metadata"]["name"]:
                same = [each for name, each in _quotas(other) if (name, each["name"]) == (flavor, quota["name"])]
                lent += sum(parse_quantity(each.get("lendingLimit", each["nominalQuota"])) for each in same)
    return own + (min(lent, parse_quantity(quota["borrowingLimit"])) if "borrowingLimit" in quota else lent)
