"""One session of Volcano's scheduler: lets PodGroups into their queues, and binds their pods as gangs.

It has the configuration that Volcano ships, installer/helm/chart/volcano/config/volcano-scheduler.conf.
The paths below are under pkg/scheduler.
"""

from collections import Counter, defaultdict
from decimal import Decimal

from .api import identity, leaving, new, now, omit_empty, path
from .manifests import GROUP_NAME, TASK
from .nodes import Nodes
from .queues import lineage, shares
from .resources import amounts, finished, requests, schedulable, short_of

OVERCOMMIT = Decimal("1.2")
ALLOCATED = ("Binding", "Bound", "Running")


def _total(pods):
    return sum((requests(pod["spec"]) for pod in pods), Counter())


def _name(pod):
    return pod["metadata"]["name"]


def _state(pod):
    """Models `getTaskStatus` in api/helpers.go."""
    if leaving(pod) and not finished(pod):
        return "Releasing"
    return "Bound" if pod["status"]["phase"] == "Pending" and "nodeName" in pod["spec"] else pod["status"]["phase"]


def _histogram(count):
    return ", ".join(sorted(f"{number} {what}" for what, number in count.items()))


class Gang:
    def __init__(self, group, pods):
        self.group, self.spec, self.size = group, group["spec"], group["spec"].get("minMember", 0)
        self.phase = group.get("status", {}).get("phase", "Pending")
        self.least = schedulable(amounts(self.spec.get("minResources")))
        self.pods, self.states = pods, {_name(pod): _state(pod) for pod in pods}
        self.placed, self.misfits = {}, {}  # By a waiting pod's name: the node that it could have, or why it has none.

    def having(self, *states):
        return [pod for pod in self.pods if self.states[_name(pod)] in states]

    def allocated(self):
        return _total(self.having(*ALLOCATED))

    def reserved(self):
        """What the gang holds without using it. Models `OnSessionOpen` in plugins/proportion/proportion.go."""
        if self.phase == "Inqueue" or (self.phase == "Running" and len(self.having(*ALLOCATED)) >= self.size):
            return self.least - self.allocated()
        return Counter()

    def is_made_up_by(self, pods):
        """Models the counts in `CheckTaskValid` and `CheckTaskReady` in api/job_info.go."""
        by_task = Counter(self.spec.get("minTaskMember"))
        lacking = by_task - Counter(pod["metadata"]["annotations"].get(TASK) for pod in pods)
        return len(pods) >= self.size and (self.size < by_task.total() or not lacking)

    def ready(self, also=()):
        """Models `IsReady` in api/job_info.go. A pod that requests nothing counts before it has a node."""
        waiting = [pod for pod in self.having("Pending") if _name(pod) in also or _total([pod]).keys() == {"pods"}]
        return self.is_made_up_by(self.having(*ALLOCATED, "Succeeded") + waiting)

    def next_phase(self):
        """Models `getPodGroupPhase` in framework/session.go. With too few pods, any group starts over."""
        if self.having("Running") and not self.ready():
            return "Unknown"
        if len(self.having("Bound", "Running", "Succeeded", "Failed")) >= self.size:
            return "Running" if self.having("Bound", "Running") else "Completed"
        return "Inqueue" if self.phase == "Inqueue" else "Pending"

    def verdict(self, pod):
        """A waiting pod's reason, and its message if it has its own. Models `TaskSchedulingReason` in job_info.go."""
        if node := self.placed.get(_name(pod)):
            name = "/".join(identity(pod))
            return "Schedulable", f"Pod {name} can possibly be assigned to {node}, once minAvailable is satisfied"
        return "Unschedulable", self.misfits.get(_name(pod))

    def summary(self):
        """Models `FitError` in api/job_info.go. It never names the queue."""
        states = _histogram({**Counter(self.states.values()), "minAvailable": self.size})
        text = f"pod group is {'ready' if self.ready() else 'not ready'}, {states}"
        if waiting := self.having("Pending"):
            text += f"; Pending: {_histogram(Counter(self.verdict(pod)[0] for pod in waiting))}"
        return text + next((f". Origin reason is {name}: {why}" for name, why in self.misfits.items()), "")


class Scheduler:
    def __init__(self, api, cluster):
        self.api, self.queues, self.nodes = api, cluster.queues, Nodes(cluster.nodes, cluster.pods)
        members = defaultdict(list)
        for pod in cluster.pods:
            if pod["spec"]["schedulerName"] == "volcano":
                members[pod["metadata"]["namespace"], pod["metadata"].get("annotations", {}).get(GROUP_NAME)] += [pod]

        def order(group):
            """Models `QueueOrderFn` and `JobOrderFn` in framework/session_plugins.go, without fair shares."""
            queue = self.queues[group["spec"]["queue"]].get("spec", {})
            priority = cluster.priorities.get(group["spec"].get("priorityClassName"), 0)
            return -queue.get("priority", 0), -priority, group["metadata"]["creationTimestamp"], identity(group)

        # `Snapshot` in cache/cache.go leaves out a group whose queue is gone.
        groups = [group for group in cluster.groups.values() if group["spec"]["queue"] in self.queues]
        self.gangs = [Gang(group, members[identity(group)]) for group in sorted(groups, key=order)]

    def session(self, guard):
        for step in (self._enqueue, self._allocate, self._report):
            for gang in self.gangs:
                with guard(identity(gang.group)):
                    step(gang)

    def allocated(self, queue):
        """For a queue's status, which includes its descendants. Models `updateQueueStatus` in framework/session.go."""
        below = (gang for gang in self.gangs if queue in ("root", *lineage(self.queues, gang.spec["queue"])))
        return sum((gang.allocated() for gang in below), Counter())

    def _neighbours(self, gang):
        return [other for other in self.gangs if other.spec["queue"] == gang.spec["queue"]]

    def _is_open(self, gang):
        return self.queues[gang.spec["queue"]].get("status", {}).get("state") == "Open"

    def _limit(self, gang):
        """Models `realCapability` in plugins/proportion/proportion.go, which never looks at a queue's parent."""
        queue = self.queues[gang.spec["queue"]]
        guaranteed = sum((shares(other, "guarantee") for other in self.queues.values()), Counter())
        limit = self.nodes.total - guaranteed + shares(queue, "guarantee")
        for name, cap in shares(queue, "capability").items():
            if cap or name not in ("cpu", "memory"):
                limit[name] = min(limit[name], cap)
        return limit

    def _cluster_lacks(self, gang):
        """Models `AddJobEnqueueableFn` in plugins/overcommit/overcommit.go."""
        held = (other.least if other.phase == "Inqueue" else other.reserved() for other in self.gangs)
        limit = Counter({name: amount * OVERCOMMIT for name, amount in self.nodes.total.items()})
        return short_of(gang.least, sum(held, self.nodes.used()), limit)

    def _queue_lacks(self, gang):
        """Models `AddJobEnqueueableFn` in plugins/proportion/proportion.go. Use beyond a minimum is not counted."""
        held = ((other.allocated() & other.least) + other.reserved() for other in self._neighbours(gang))
        return short_of(gang.least, sum(held, Counter()), self._limit(gang))

    def _enqueue(self, gang):
        """Models `Execute` in actions/enqueue/enqueue.go. Only an event tells why a group was not let in."""
        if gang.phase != "Pending":
            return
        if names := self._cluster_lacks(gang):
            message = "resource in cluster is overused: " + ", ".join(f"overused {name}" for name in names)
        elif "minResources" in gang.spec and not self._is_open(gang):
            return
        elif names := self._queue_lacks(gang):
            message = "queue resource quota insufficient: " + ", ".join(f"insufficient {name}" for name in names)
        else:
            gang.phase = "Inqueue"
            return
        self.api.event(gang.group, "Normal", "Unschedulable", message, "volcano")

    def _allocate(self, gang):
        """Binds the gang or none of it. Models `allocateResourcesForTasks` in actions/allocate/allocate.go."""
        waiting = [pod for pod in gang.having("Pending") if not pod["spec"].get("schedulingGates")]
        candidates = gang.having(*ALLOCATED, "Succeeded", "Pending")
        if not waiting or gang.phase == "Pending" or not self._is_open(gang) or not gang.is_made_up_by(candidates):
            return
        used, placed = sum((other.allocated() for other in self._neighbours(gang)), Counter()), []
        for pod in waiting:
            if short_of(_total([pod]), used + _total(placed), self._limit(gang)):
                continue  # `queueAllocatable` in proportion.go says nothing.
            node, objection = self.nodes.find(pod)
            if node:
                self.nodes.take(pod, node)
                gang.placed[_name(pod)] = node
                placed.append(pod)
                continue
            gang.misfits[_name(pod)] = objection
            candidates.remove(pod)
            if not gang.is_made_up_by(candidates):
                break
        ready = gang.ready(also=gang.placed)
        for pod in placed:
            if ready:
                self._bind(gang, pod, gang.placed[_name(pod)])
            else:
                self.nodes.give_back(pod, gang.placed[_name(pod)])

    def _bind(self, gang, pod, node):
        """Models `SchedulerCache.Bind` in cache/cache.go."""
        binding = new("Binding", *reversed(identity(pod)), target={"kind": "Node", "name": node})
        binding["metadata"]["uid"] = pod["metadata"]["uid"]
        self.api.call("POST", path("Pod", *identity(pod)) + "/binding", binding, ignore=(404, 409))
        gang.states[_name(pod)] = "Binding"
        message = f"Successfully assigned {'/'.join(identity(pod))} to {node}"
        self.api.event(pod, "Normal", "Scheduled", message, "volcano")

    def _report(self, gang):
        """Models `jobStatus` in framework/session.go and `RecordJobStatusEvent` in cache/cache.go."""
        old, condition, waiting = gang.group.get("status", {}), _condition(gang), gang.having("Pending")
        status = {state.lower(): len(gang.having(state)) for state in ("Running", "Succeeded", "Failed")}
        status = omit_empty(status | {"phase": gang.next_phase(), "conditions": old.get("conditions")})
        if condition and (status != old or not _has(old, condition)):
            status = _with(status, condition)
        self.api.set_status(gang.group, status)
        if status["phase"] in ("Pending", "Inqueue", "Unknown"):
            message = f"{len(waiting)}/{len(gang.pods)} tasks in gang unschedulable: {gang.summary()}"
            self.api.event(gang.group, "Warning", "Unschedulable", message, "volcano")
        elif status != old:
            self.api.event(gang.group, "Normal", "Scheduled", "pod group is ready", "volcano")
        for pod in waiting:
            reason, message = gang.verdict(pod)
            told = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message or gang.summary()}
            if not pod["spec"].get("schedulingGates") and not _has(pod["status"], told):
                self.api.event(pod, "Warning", "FailedScheduling", told["message"], "volcano")
                self.api.set_status(pod, _with(pod["status"], told))


def _condition(gang):
    """Models `OnSessionClose` in plugins/gang/gang.go. A group without pods gets no condition."""
    if not gang.pods:
        return None
    if gang.ready():
        return {"type": "Scheduled", "status": "True", "reason": "tasks in gang are ready to be scheduled"}
    lacking = gang.size - len(gang.having(*ALLOCATED, "Succeeded")) - len(gang.placed)
    message = f"{lacking}/{len(gang.pods)} tasks in gang unschedulable: {gang.summary()}"
    return {"type": "Unschedulable", "status": "True", "reason": "NotEnoughResources", "message": message}


def _has(status, condition):
    return any(condition.items() <= each.items() for each in status.get("conditions", []))


def _with(status, condition):
    """Models `UpdatePodGroupCondition` in framework/session.go. Unschedulable stays after the gang has started."""
    by_type = {each["type"]: each for each in status.get("conditions", [])}
    by_type[condition["type"]] = condition | {"lastTransitionTime": now()}
    return status | {"conditions": list(by_type.values())}
