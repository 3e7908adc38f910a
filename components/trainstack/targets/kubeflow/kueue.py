"""A queue as Kueue's objects."""

import math
from collections.abc import Iterable, Iterator

from trainstack.errors import Problem
from trainstack.kubernetes.names import QUEUE, STACK, Object, cluster_wide, metadata, quantity
from trainstack.kubernetes.options import QueueOptions, options
from trainstack.kubernetes.settings import Cluster
from trainstack.kubernetes.volumes import size
from trainstack.planning.names import digest, slug
from trainstack.planning.plan import QueuePlan
from trainstack.targets.kubeflow.trainjob import KUEUE

# Kueue admits nothing that asks for a resource which the queue does not cover, so these always are.
_UNLIMITED = {"cpu": "1M", "memory": "1Pi", "ephemeral-storage": "1Pi"}
_ACTIVE = {"pulumi.com/waitFor": "condition=Active", "pulumi.com/timeoutSeconds": "120"}


def _object(kind: str, described: Object, **fields: object) -> Object:
    return {"apiVersion": KUEUE, "kind": kind, "metadata": described, **fields}


def _camel(word: str) -> str:
    return word.title().replace("_", "")


def queue_objects(cluster: Cluster, queue: QueuePlan) -> list[Object]:
    if queue.spec.existing:
        return []
    chosen = options(QueueOptions, queue.spec.kubernetes)
    namespace, own_name = chosen.namespace or cluster.namespace, cluster_queue_name(cluster, queue)
    labels = {STACK: cluster_wide(queue.stack_id, cluster.namespace), QUEUE: queue.name}
    flavors = {gpu_type: _flavor(cluster, queue, gpu_type) for gpu_type in queue.spec.gpus_by_type}
    quotas: list[Object] = [
        {"name": name, "resources": _quota(cluster, queue, gpu_type)} for gpu_type, (name, _) in flavors.items()
    ]
    spec = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "queueingStrategy": "StrictFIFO" if chosen.strict_order else "BestEffortFIFO",
        "preemption": {"withinClusterQueue": _camel(chosen.preemption), "reclaimWithinCohort": _camel(chosen.reclaim)},
        # One group, since a topology needs all of a pod's resources to come from one flavor.
        "resourceGroups": [{"coveredResources": [each["name"] for each in quotas[0]["resources"]], "flavors": quotas}],
        **({"cohortName": chosen.cohort} if chosen.cohort else {}),
    }
    return [
        *(each for _, made in flavors.values() for each in made),
        _object("ClusterQueue", metadata(own_name, None, labels, **_ACTIVE), spec=spec),
        _object("LocalQueue", metadata(queue.name, namespace, labels), spec={"clusterQueue": own_name}),
        *(
            _object("WorkloadPriorityClass", metadata(priority_name(cluster, queue, name), None, labels), value=value)
            for name, value in queue.spec.priorities.items()
        ),
    ]


def cluster_queue_name(cluster: Cluster, queue: QueuePlan) -> str:
    """Other stacks find it, and so the queue's priority classes, through the LocalQueue."""
    return f"{slug(queue.name, 35)}-{digest([queue.stack_id, queue.key, cluster.namespace])[:8]}"


def priority_name(cluster: Cluster, queue: QueuePlan, name: str) -> str:
    return f"{cluster_queue_name(cluster, queue)}-{slug(name, 18)}"


def numbered_priority(cluster: Cluster, stack_id: str, value: int) -> Object:
    label = cluster_wide(stack_id, cluster.namespace)
    name = f"{slug(stack_id, 30)}-{digest(label)[:8]}-priority-{str(value).replace('-', 'm')}"
    return _object("WorkloadPriorityClass", metadata(name, None, {STACK: label}), value=value)


def _flavor(cluster: Cluster, queue: QueuePlan, gpu_type: str | None) -> tuple[str, list[Object]]:
    """A flavor's name and objects. The stack's queues share it, since only the same flavor can be borrowed."""
    nodes, chosen = cluster.nodes_with(gpu_type), options(QueueOptions, queue.spec.kubernetes)
    if nodes.flavor:
        return nodes.flavor, []
    label, made = cluster_wide(queue.stack_id, cluster.namespace), []
    spec: Object = {
        "nodeLabels": nodes.node_labels | chosen.node_labels,
        "tolerations": [each.rendered() for each in (*nodes.tolerations, *chosen.tolerations)],
    }

    def name_for(word: str, content: object) -> str:
        """Named after its content, since neither can be changed while it is in use."""
        return f"{slug(queue.stack_id, 30)}-{slug(word, 16)}-{digest([label, word.lower(), content])[:8]}"

    if chosen.topology:
        spec["topologyName"] = name_for("topology", chosen.topology)
        levels = {"levels": [{"nodeLabel": level} for level in chosen.topology]}
        made.append(_object("Topology", metadata(spec["topologyName"], None, {STACK: label}), spec=levels))
    spec = {key: value for key, value in spec.items() if value}
    name = name_for(gpu_type or "any", spec)
    return name, [
        *made,
        _object("ResourceFlavor", metadata(name, None, {STACK: label}), **({"spec": spec} if spec else {})),
    ]


def _quota(cluster: Cluster, queue: QueuePlan, gpu_type: str | None) -> list[Object]:
    spec, chosen = queue.spec, options(QueueOptions, queue.spec.kubernetes)
    capped = {"cpu": quantity(f"{spec.cpus:f}")} if spec.cpus else {}
    capped |= ({"memory": size(spec.memory)} if spec.memory else {}) | chosen.resources
    quota = {name: {"nominalQuota": amount} for name, amount in (_UNLIMITED | capped).items()}
    for name in capped.keys() & _UNLIMITED.keys() if chosen.cohort else ():
        quota[name]["borrowingLimit"] = "0"  # Else a neighbour without a cap would lift this one.
    for other in spec.gpus_by_type:
        quota[cluster.resource_of(other)] = {"nominalQuota": "0"}
    gpus = spec.gpus_by_type[gpu_type]
    limits = {"borrowingLimit": chosen.borrow, "lendingLimit": None if chosen.lend is None else min(chosen.lend, gpus)}
    amounts = {"nominalQuota": gpus} | {key: value for key, value in limits.items() if value is not None}
    quota[cluster.resource_of(gpu_type)] = {key: quantity(value) for key, value in amounts.items()}
    return [{"name": name, **amounts} for name, amounts in quota.items()]


def borrowable(cluster: Cluster, queue: QueuePlan, others: Iterable[QueuePlan]) -> float:
    """The most that the queue can borrow of one type. An existing flavor may have lenders that we do not see."""
    chosen = options(QueueOptions, queue.spec.kubernetes)
    if not chosen.cohort:
        return 0
    pools: dict[str, float] = {}
    for gpu_type in queue.spec.gpus_by_type:
        name, made = _flavor(cluster, queue, gpu_type)
        pools[name] = 0 if made else math.inf
    for other in others:
        theirs = options(QueueOptions, other.spec.kubernetes)
        for gpu_type, gpus in other.spec.gpus_by_type.items() if theirs.cohort == chosen.cohort else ():
            if other.key != queue.key and (name := _flavor(cluster, other, gpu_type)[0]) in pools:
                pools[name] += gpus if theirs.lend is None else min(gpus, theirs.lend)
    return min(max(pools.values()), math.inf if chosen.borrow is None else chosen.borrow)


def check_queue(cluster: Cluster, queue: QueuePlan) -> Iterator[Problem]:
    spec, chosen = queue.spec, options(QueueOptions, queue.spec.kubernetes)
    for gpu_type in {} if spec.existing else spec.gpus_by_type:
        nodes = cluster.nodes_with(gpu_type)
        fix = f"Give them in `target.gpu_types.{gpu_type}.node_labels`."
        if len(spec.gpus_by_type) > 1 and not (nodes.node_labels or nodes.resource):
            yield Problem(("gpus",), f"a run's type is told by node labels, and {gpu_type} has none. {fix}")
        elif nodes.node_labels or chosen.node_labels or nodes.flavor or nodes.resource:
            continue
        elif chosen.topology:
            yield Problem(("kubernetes", "topology"), "Kueue needs `node_labels` to place by topology. Add one.")
        elif gpu_type:
            message = f"no node labels are known for it, so runs may get any type. {fix}"
            yield Problem(("gpu_type",), message, gpu_type, warning=True)
    if len({slug(name, 18) for name in spec.priorities}) < len(spec.priorities):
        yield Problem(("priorities",), "two of these have the same first 18 letters and digits. Rename one.")
