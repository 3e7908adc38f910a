"""One pass of Volcano's scheduler: lets PodGroups into their queues, and binds their pods as gangs."""

from collections import Counter, defaultdict

from .api import identity, leaving, new, now, omit_empty, path
from .manifests import GROUP_NAME
from .nodes import Nodes
from .resources import above, amounts, finished, requests

OVER_QUOTA = "queue resource quota insufficient"


def _total(pods):
    return sum((requests(pod["spec"]) for pod in pods), Counter())


class Gang:
    def __init__(self, group, pods):
        self.group, self.spec, self.size = group, group["spec"], group["spec"].get("minMember", 0)
        self.pods = [pod for pod in pods if not leaving(pod)]
        self.bound = [pod for pod in self.pods if "nodeName" in pod["spec"]]
        self.waiting = [pod for pod in self.pods if "nodeName" not in pod["spec"] and not finished(pod)]
        self.allocated = _total(pod for pod in pods if "nodeName" in pod["spec"] and not finished(pod))
        self.reserved = Counter()
        if self.pods and all(map(finished, self.pods)):
            self.phase = "Completed"
        elif self.bound and len(self.bound) >= self.size:
            self.phase = "Running"
        elif group.get("status", {}).get("phase") == "Inqueue":
            self.enqueue()
        else:
            self.phase = "Pending"

    def lacks(self):
        return amounts(self.spec.get("minResources")) - self.allocated

    def enqueue(self):
        self.phase, self.reserved = "Inqueue", self.lacks()


class Scheduler:
    def __init__(self, api, queues, groups, pods):
        self.api = api
        self.queues = {queue["metadata"]["name"]: queue for queue in queues}
        self.nodes = Nodes(api.list("Node"), pods)
        members = defaultdict(list)
        for pod in pods:
            if pod["spec"]["schedulerName"] == "volcano":
                members[pod["metadata"]["namespace"], pod["metadata"].get("annotations", {}).get(GROUP_NAME)] += [pod]
        values = {each["metadata"]["name"]: each["value"] for each in api.list("PriorityClass")}

        def order(group):
            queue = self.queues.get(group["spec"]["queue"], {}).get("spec", {})
            priority = values.get(group["spec"].get("priorityClassName"), 0)
            return -queue.get("priority", 0), -priority, group["metadata"]["creationTimestamp"], identity(group)

        self.gangs = [Gang(group, members[identity(group)]) for group in sorted(groups, key=order)]

    def _lineage(self, name):
        names = []
        while name in self.queues and name not in names:
            names.append(name)
            name = self.queues[name].get("spec", {}).get("parent")
        return names

    def _under(self, queue):
        return [gang for gang in self.gangs if queue in self._lineage(gang.spec["queue"])]

    def allocated(self, queue):
        return sum((gang.allocated for gang in self._under(queue)), Counter())

    def _over_quota(self, gang, wanted, with_reservations):
        for name in self._lineage(gang.spec["queue"]):
            used = self.allocated(name)
            if with_reservations:
                used = sum((other.reserved for other in self._under(name)), used)
            if set(above(used + wanted, amounts(self.queues[name].get("spec", {}).get("capability")))) & set(wanted):
                return True
        return False

    def _enqueue(self, gang):
        """Lets the gang in, or says why not."""
        if self._over_quota(gang, gang.lacks(), with_reservations=True):
            return OVER_QUOTA
        if gang.lacks() - (self.nodes.room() - sum((other.reserved for other in self.gangs), Counter())):
            return "resource in cluster is overused"
        gang.enqueue()
        return None

    def _allocate(self, gang):
        """Binds enough pods to make up the gang, or none. Says why a pod was left out."""
        placed, reason = [], None
        for pod in gang.waiting:
            if pod["spec"].get("schedulingGates"):
                continue
            if self._over_quota(gang, _total([pod, *(each for each, _ in placed)]), with_reservations=False):
                reason = OVER_QUOTA
                continue
            node, objection = self.nodes.find(pod)
            reason = objection or reason
            if node:
                self.nodes.take(pod, node)
                placed.append((pod, node))
        if len(gang.bound) + len(placed) < gang.size:
            for pod, node in placed:
                self.nodes.give_back(pod, node)
            return reason
        for pod, node in placed:
            binding = new("Binding", *reversed(identity(pod)), target={"kind": "Node", "name": node})
            binding["metadata"]["uid"] = pod["metadata"]["uid"]
            self.api.call("POST", path("Pod", *identity(pod)) + "/binding", binding, ignore=(404, 409))
            gang.waiting.remove(pod)
            gang.allocated += requests(pod["spec"])
            gang.phase, gang.reserved = "Running", Counter()
        return reason

    def schedule(self, gang):
        queue = self.queues.get(gang.spec["queue"])
        if not queue or leaving(gang.group):
            return
        reason = None
        if gang.phase == "Pending" and queue.get("status", {}).get("state") == "Open":
            reason = self._enqueue(gang)
            if reason:
                self.api.event(gang.group, "Normal", "Unschedulable", reason, "volcano")
        if gang.phase in ("Inqueue", "Running"):
            reason = self._allocate(gang)
        self._report(gang, reason)

    def _report(self, gang, reason):
        conditions = gang.group.get("status", {}).get("conditions", [])
        if gang.phase == "Running":
            conditions = _with(
                conditions, type="Scheduled", status="True", reason="tasks in gang are ready to be scheduled"
            )
        elif gang.phase != "Completed":
            waiting = f"{len(gang.waiting)} Pending, " if gang.waiting else ""
            message = (
                f"{gang.size - len(gang.bound)}/{len(gang.pods)} tasks in gang unschedulable: "
                f"pod group is not ready, {waiting}{gang.size} minAvailable" + (f"; {reason}" if reason else "")
            )
            # As in Volcano, this condition stays after the gang has started.
            conditions = _with(
                conditions, type="Unschedulable", status="True", reason="NotEnoughResources", message=message
            )
            self.api.event(gang.group, "Warning", "Unschedulable", message, "volcano")
        count = Counter(pod["status"]["phase"].lower() for pod in gang.pods)
        status = {key: count[key] for key in ("running", "succeeded", "failed")}
        self.api.set_status(gang.group, omit_empty(status | {"phase": gang.phase, "conditions": conditions}))
        for pod in gang.waiting if reason else ():
            self.api.event(pod, "Warning", "FailedScheduling", reason, "volcano")
            fields = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": reason}
            self.api.set_status(
                pod, pod["status"] | {"conditions": _with(pod["status"].get("conditions", []), **fields)}
            )


def _with(conditions, **condition):
    if any(condition.items() <= each.items() for each in conditions):
        return conditions
    others = [each for each in conditions if each["type"] != condition["type"]]
    return [*others, condition | {"lastTransitionTime": now()}]
