"""The Pulumi resources of a queue, a storage and a run on Kubernetes."""

import json
from collections.abc import Mapping
from typing import Any

import pulumi

from trainstack.common.names import digest
from trainstack.components.component import Part
from trainstack.components.declared import DeclaredRun
from trainstack.components.job import declare_job, declare_snapshot, store_inputs
from trainstack.components.plugin import Carrier, Watcher
from trainstack.components.queue import Queue
from trainstack.components.storage import Storage
from trainstack.planning.plan import RunPlan
from trainstack.targets.kubernetes import pod
from trainstack.targets.kubernetes.names import QUEUE, RUN, STACK, Object, cluster_wide, metadata
from trainstack.targets.kubernetes.objects import Generation, encoded, file_map
from trainstack.targets.kubernetes.plugin import declare, declare_shared
from trainstack.targets.kubernetes.target import KubernetesTarget
from trainstack.targets.kubernetes.volumes import claim_name, storage_objects


def _cluster(component: Part[Any]) -> KubernetesTarget:
    assert isinstance(component.target, KubernetesTarget)
    return component.target


def _hold_name(component: Part[Any], document: Object) -> None:
    """Lets the ledger refuse a new key for the same object, which Pulumi would adopt and then delete."""
    described = document["metadata"]
    if component.planned.early.spec.kubernetes.get("name") and "value" not in document:
        place = "/".join(filter(None, [described.get("namespace"), described["name"]]))
        component.deployment.ledger.entries["names"][f"{document['kind']} {place}"] = component.key


def queue(component: Queue) -> list[pulumi.Resource]:
    plan, queues = component.planned.early, component.deployment.components["queues"]
    parents: list[pulumi.CustomResource] = queues[plan.parent.key].parts[:1] if plan.parent else []
    parts: list[pulumi.Resource] = []
    for document in _cluster(component).queueing.queue_objects(plan):
        described = document["metadata"]
        if QUEUE in described["labels"]:
            _hold_name(component, document)
        if QUEUE not in described["labels"]:
            parts.append(declare_shared(component, described["name"], document, *parts))
        elif "value" in document:
            # A PriorityClass cannot be given another value.
            options = component.options(delete_before_replace=True)
            parts.append(declare(component, described["name"], document, options))
        elif parents and "parent" in document["spec"]:
            below = document | {"metadata": _after(described, parents[0])}
            parts.append(declare(component, component.key, below, component.options()))
        else:
            frozen = ["spec.clusterQueue"] if "clusterQueue" in document["spec"] else None
            options = component.options(*parts, replace_on_changes=frozen, delete_before_replace=bool(frozen))
            parts.append(declare(component, component.key, document, options))
    return parts


def storage(component: Storage) -> list[pulumi.Resource]:
    namespace, planned = _cluster(component).namespace, component.planned
    late = None if planned.late is None else planned.late.apply(lambda plan: storage_objects(plan, namespace))
    parts: list[pulumi.Resource] = []
    for index, early in enumerate(storage_objects(planned.early, namespace)):
        document = early if late is None else early | {key: late[index][key] for key in ("metadata", "spec")}
        if planned.early.spec.kind == "vepfs":
            _hold_name(component, early)
        # Deleting a claim may delete its volume. A vePFS claim only points at files that are elsewhere.
        kept = {"retain_on_delete": True} if planned.early.spec.kind == "pvc" else {}
        parts.append(declare(component, component.key, document, component.options(*parts, **kept)))
    return parts


def job(run: DeclaredRun) -> tuple[Watcher, pulumi.Resource]:
    cluster, early = _cluster(run), run.planned.early
    shape = cluster.job_objects(Generation(cluster.job_request(early), early.id, early.output, ""))

    def request(plan: RunPlan) -> Object:
        return {"request": json.dumps(cluster.job_request(plan)), "scheduling": cluster.scheduling(plan)}

    launcher, launcher_map = _launcher(run)
    needed = [launcher_map, *_snapshot(run), *_secret(run)]
    needed += [
        declare_shared(run, each["metadata"]["name"], each) for each in cluster.queueing.numbered_priority(early)
    ]
    kinds = [each["kind"] for each in shape]
    own = declare_job(
        run,
        f"{cluster.kind}:Run",
        request,
        *needed,
        launcher=launcher.address,
        kinds=kinds,
        protected=run.protected,
        needs=_needs(run),
    )
    last: pulumi.CustomResource = own
    documents = own.objects.apply(json.loads)
    for index, expected in enumerate([] if early.spec.suspend else shape):
        document = {key: expected[key] if key in ("apiVersion", "kind") else documents[index][key] for key in expected}
        is_job = index == len(shape) - 1
        if is_job:
            document["metadata"] = _after(document["metadata"], last)
        # Left to the run's own resource, since a runtime cannot go while a job that Pulumi missed still uses it.
        last = declare(run, run.key, document, run.options(last, deleted_with=None if is_job else own))
    return own, last


def _needs(run: DeclaredRun) -> list[str]:
    """The objects that Pulumi deletes once no run's definition names them."""
    plan = run.planned.early
    classes = [f"priority {plan.priority}" for _ in _cluster(run).queueing.numbered_priority(plan)]
    claims = [f"claim {claim_name(mount)}" for mount in plan.mounts if mount.spec.kind == "vepfs"]
    return [*(["`secrets`"] if plan.spec.secrets else []), *classes, *claims]


def _after(described: pulumi.Input[Object], earlier: pulumi.CustomResource) -> pulumi.Output[Object]:
    """Keeps preview from a dry run, which webhooks would refuse while a runtime or a queue is not there yet."""
    return pulumi.Output.all(described, earlier.id).apply(lambda known: known[0])


def _files(run: DeclaredRun, name: str, file: str, packed: Carrier) -> pulumi.Resource:
    """Pulumi leaves it in place, since older jobs may still need it. The ledger and the snapshot delete it."""
    namespace = _cluster(run).namespace
    document = file_map(
        packed.address, namespace, cluster_wide(run.planned.early.stack_id, namespace), file, packed.content
    )
    return declare_shared(run, name, document, retain_on_delete=True)


def _launcher(run: DeclaredRun) -> tuple[Carrier, pulumi.Resource]:
    deployment, plan = run.deployment, run.planned.early
    versions: list[Any] = deployment.shared("versions of runs", list)
    versions.append([plan.id, plan.scheduling(), _cluster(run).scheduling(plan)])

    def declare_launcher(name: str) -> Carrier:
        inputs = {"stack": plan.stack_id, "runs": deployment.ledger.resource.urn.apply(lambda _: digest(versions)[:12])}
        return Carrier(f"{run.target.kind}:Launcher", name, inputs, pulumi.ResourceOptions())

    launcher = run.once_per_site("launcher", "launcher", declare_launcher)
    return launcher, _files(run, "trainstack launcher", "runtime.zip", launcher)


def _snapshot(run: DeclaredRun) -> list[pulumi.Resource]:
    cluster, plan = _cluster(run), run.planned.early
    if (code := plan.run_files.code) is None:
        return []
    sent, store, token = cluster.transport.locate(plan.stack_id, code), cluster.code_store, f"{cluster.kind}:Snapshot"
    if not (store and sent.in_store):
        packed = declare_snapshot(run, token, code, sent.address, stack=plan.stack_id)
        return [_files(run, f"code of {code.label}", "code.tar.gz", packed)]
    parts: list[pulumi.Resource] = [
        declare_snapshot(run, token, code, sent.address, stack=plan.stack_id, **store_inputs(store))
    ]
    if store.access_key:
        values = {"AWS_ACCESS_KEY_ID": store.access_key, "AWS_SECRET_ACCESS_KEY": store.secret_key}
        parts.append(
            declare_shared(run, "code store", _secret_object(run, pod.store_secret_name(cluster, plan), values, {}))
        )
    return parts


def _secret(run: DeclaredRun) -> list[pulumi.Resource]:
    plan = run.planned.early
    if not run.secrets:
        return []
    document = _secret_object(run, pod.secret_name(plan), run.secrets, {RUN: plan.name})
    return [
        declare(
            run, run.key, document, run.options(protect=False, ignore_changes=["data"] if plan.spec.frozen else None)
        )
    ]


def _secret_object(run: DeclaredRun, name: str, values: Mapping[str, Any], labels: Mapping[str, str]) -> Object:
    namespace = _cluster(run).namespace
    described = metadata(name, namespace, {STACK: cluster_wide(run.planned.early.stack_id, namespace), **labels})
    data = {
        key: pulumi.Output.secret(value).apply(lambda text: encoded(str(text).encode()))
        for key, value in values.items()
    }
    return {"apiVersion": "v1", "kind": "Secret", "metadata": described, "data": data}
