"""Checks that Trainer and Kueue fit each other and us, and that a run fits a queue that is not the stack's own."""

import math
from decimal import Decimal

from trainstack.common.errors import TrainstackError
from trainstack.runs.scheduler import Warn
from trainstack.targets.kubernetes.api import path_of
from trainstack.targets.kubernetes.kubeflow.trainjob import KUEUE, TRAINER
from trainstack.targets.kubernetes.names import Object, parse_quantity
from trainstack.targets.kubernetes.objects import JobRequest
from trainstack.targets.kubernetes.preflight import check_room, if_allowed, require
from trainstack.targets.kubernetes.scheduler import KubernetesScheduler
from trainstack.targets.kubernetes.volcano_cluster import check_gang

_checked: dict[tuple[str, str], str] = {}
# Neither API's version changes with its fields, and anyone may read a schema. So a field tells the release.
_RELEASES = {
    TRAINER: ("Kubeflow Trainer", "2.2", b'"runtimePatches"', "Earlier releases have other fields."),
    KUEUE: ("Kueue", "0.17", b'"preemptionGates"', "An earlier one admits a job of Trainer 2.2 and never starts it."),
}


def check_release(client: KubernetesScheduler, api_version: str) -> None:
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


def check_references(client: KubernetesScheduler, request: JobRequest, warn: Warn) -> None:
    if runtime := request["runtime"]:
        namespace = client.namespace if runtime["kind"] == "TrainingRuntime" else None
        with if_allowed(f"that the runtime {runtime['name']} is there", warn):
            require(
                client, path_of(TRAINER, f"{runtime['kind'].lower()}s", namespace), runtime["kind"], runtime["name"]
            )
    if "volcano" in request:
        check_gang(client, request, warn)
    elif request["job_labels"]:
        _check_kueue(client, request, warn)


def _check_kueue(client: KubernetesScheduler, request: JobRequest, warn: Warn) -> None:
    check_release(client, KUEUE)
    if priority := request["existing_priority"]:
        with if_allowed(f"that the priority class {priority} is there", warn):
            require(client, path_of(KUEUE, "workloadpriorityclasses"), "WorkloadPriorityClass", priority)
    if queue := request["existing_queue"]:
        with if_allowed(f"that the run fits the quota behind queue {queue}", warn):
            local = require(client, client.path((KUEUE, "localqueues")), "LocalQueue", queue)
            shared = require(client, path_of(KUEUE, "clusterqueues"), "ClusterQueue", local["spec"]["clusterQueue"])
            _check_fit(client, request, queue, shared)


def _quotas(queue: Object) -> list[tuple[str, Object]]:
    groups = queue["spec"].get("resourceGroups", [])
    return [(flavor["name"], each) for group in groups for flavor in group["flavors"] for each in flavor["resources"]]


def _check_fit(client: KubernetesScheduler, request: JobRequest, name: str, queue: Object) -> None:
    def room(resource: str) -> Decimal | None:
        offers = [(flavor, quota) for flavor, quota in _quotas(queue) if quota["name"] == resource]
        return max((_capacity(client, queue, *offer) for offer in offers), default=None)

    check_room(request, name, room)


def _capacity(client: KubernetesScheduler, queue: Object, flavor: str, quota: Object) -> Decimal:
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
