"""Volcano's queue controller, and the tree of queues."""

from .api import new
from .resources import amounts, quantities


def parent_of(queue):
    return queue.get("spec", {}).get("parent")


def children(queues, name):
    return [queue for queue in queues.values() if parent_of(queue) == name]


def lineage(queues, name):
    """The names of a queue and of its ancestors, nearest first and without `root`."""
    names = []
    while name in queues and name not in ("root", *names):
        names.append(name)
        name = parent_of(queues[name])
    return names


def shares(queue, field):
    """A queue's `capability`, `deserved` or `guarantee`."""
    written = queue.get("spec", {}).get(field, {})
    return amounts(written.get("resource") if field == "guarantee" else written)


def create_built_in(api):
    """Models `newDefaultAndRootQueue` in pkg/scheduler/cache/cache.go."""
    for name in ("root", "default"):
        api.create(new("Queue", name, spec={"weight": 1, "reclaimable": name == "default"}))


def sync(api, queue, allocated):
    """Models `syncQueue` in pkg/controllers/queue/queue_controller_action.go. It stores no count of PodGroups."""
    if queue["metadata"]["name"] != "root" and not parent_of(queue):
        queue = api.patch(queue, {"spec": {"parent": "root"}})
    state = queue.get("status", {}).get("state", "Open")
    api.set_status(queue, {"state": state, "allocated": {"cpu": "0", "memory": "0"} | quantities(allocated)})
