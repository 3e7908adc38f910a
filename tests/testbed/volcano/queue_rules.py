"""The webhook's rules for Queues, after pkg/webhooks/admission/queues/validate/validate_queue.go."""

from collections import Counter

from .queues import children, lineage, parent_of, shares
from .resources import quantities

FIELDS = ("capability", "deserved", "guarantee")
MAX_DEPTH = 5  # `defaultMaxQueueDepth` in cmd/webhook-manager/app/options/options.go


def default_queue(api, queue):
    """Models `createQueuePatch` in pkg/webhooks/admission/queues/mutate/mutate_queue.go."""
    spec = queue.get("spec", {})
    return {"reclaimable": True} | spec | {"weight": spec.get("weight") or 1}


def _name(queue):
    return queue["metadata"]["name"]


def _shown(resource, amount):
    """Models `formatResourceWithType`. Volcano counts devices in thousandths."""
    return quantities({resource: amount})[resource] if resource in ("cpu", "memory") else f"{amount * 1000:.2f}"


def _listed(amounts):
    """Models `Resource.String` in pkg/scheduler/api/resource_info.go."""
    names = ["cpu", "memory", *sorted(amounts.keys() - {"cpu", "memory"})]
    return ", ".join(f"{name} {amounts[name] * (1 if name in ('memory', 'pods') else 1000):.2f}" for name in names)


def _own_faults(queue):
    """Models `validateResourceQuantityOfQueue`."""
    capability, deserved, guarantee = (shares(queue, field) for field in FIELDS)
    for field in FIELDS:
        for resource, amount in shares(queue, field).items():
            if amount < 0:
                yield f"{field}.{resource}: must be greater than or equal to 0"
            if "/" in resource and amount % 1:
                yield f"{field}.{resource}: must be an integer"
    for resource, amount in guarantee.items():
        if resource not in deserved or amount > deserved[resource]:
            yield f"deserved[{resource}] must be >= guarantee[{resource}]"
    for resource, amount in capability.items():
        if deserved[resource] > amount:
            yield f"deserved[{resource}] must be <= capability[{resource}]"


def _placement_faults(queues, queue):
    """Models `validateHierarchicalQueue` and `validateQueueDepth`."""
    name, parent = _name(queue), parent_of(queue)
    if parent in (None, "", "root"):
        return
    if parent == name:
        yield f"queue {name} cannot use itself as parent"
    elif parent not in queues:
        yield f'failed to get parent queue {parent} of queue {name}: queue.scheduling.volcano.sh "{parent}" not found'
    elif len(lineage(queues, parent)) >= MAX_DEPTH:
        yield f"queue {name} exceeds the maximum allowed depth of {MAX_DEPTH}"
    elif not children(queues, parent) and (pods := queues[parent].get("status", {}).get("allocated", {}).get("pods")):
        yield f"queue {parent} cannot be the parent queue of queue {name} because it has allocated Pods: {pods}"


def _sum_faults(parent, below, subject):
    """Models the sums of `validateSiblingsSum` and `validateChildrenConstraints`."""
    for field in ("guarantee", "deserved"):
        total, limit = Counter(), shares(parent, field)
        for child in below:
            total.update(shares(child, field))
        # For `LessPartly`, a parent that does not name a device has too few of it, even for a child that names 0.
        if total - limit or total.keys() - limit.keys() - {"cpu", "memory"}:
            yield (
                f"{subject} {_name(parent)} validation failed: sum of children's {field} ({_listed(total)}) "
                f"exceeds parent's {field} limit ({_listed(limit)})"
            )


def _largest_cap_below(queues, name, resource):
    """Models `findSubtreeMaxCapability`."""
    caps = (
        shares(child, "capability")[resource] or _largest_cap_below(queues, _name(child), resource)
        for child in children(queues, name)
    )
    return max(caps, default=0)


def _tree_faults(queues, queue):
    """Models `validateHierarchicalQueueResources`. Capabilities are compared one by one, and never summed."""
    name, ancestors = _name(queue), [queues[each] for each in lineage(queues, parent_of(queue))]
    for resource, cap in (+shares(queue, "capability")).items():
        said = f"queue {name} capability[{resource}]={_shown(resource, cap)}"
        above = next(filter(None, (shares(each, "capability")[resource] for each in ancestors)), cap)
        if cap > above:
            yield f"{said} exceeds its ancestor's capability={_shown(resource, above)}"
        if cap < (below := _largest_cap_below(queues, name, resource)):
            yield f"{said} is smaller than its descendants' max capability={_shown(resource, below)}"
    if ancestors:
        yield from _sum_faults(ancestors[0], children(queues | {name: queue}, parent_of(queue)), "parent queue")
    yield from _sum_faults(queue, children(queues, name), "queue")


def _deletion_faults(queues, name):
    """Models `validateQueueDeleting`."""
    if name in ("default", "root"):
        yield f"`{name}` queue can not be deleted"
    elif below := list(map(_name, children(queues, name))):
        yield f"queue {name} can not be deleted because it has {len(below)} child queues: {', '.join(below)}"


def queue_faults(api, queue, old):
    """Models `AdmitQueues`."""
    queues = api.by_name("Queue")
    if not queue:
        yield from _deletion_faults(queues, _name(old))
        return
    yield from _own_faults(queue)
    moved = not old or parent_of(old) != parent_of(queue)
    resized = old and any(dict(shares(old, field)) != dict(shares(queue, field)) for field in FIELDS)
    if moved:
        yield from _placement_faults(queues, queue)
    if _name(queue) != "root" and (moved or resized):
        yield from _tree_faults(queues, queue)
    elif resized:
        yield "root queue's resource attributes (capability, deserved, guarantee) cannot be modified"
