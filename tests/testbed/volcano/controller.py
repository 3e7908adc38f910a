"""Volcano's job controller: turns changes into requests, picks their actions, and repeats those that fail."""

import logging
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from . import manifests
from .admission import PLAYED_ACTIONS, events_of
from .api import GROUPS, explain, identity, leaving
from .jobs import SYNC, Job, phase_of, task_of

MAX_REQUEUES = 15  # `defaultMaxRequeueNum` in cmd/controller-manager/app/options/options.go
FIRST_DELAY = 0.005  # Seconds, doubled at each failure, as in client-go's `DefaultTypedControllerRateLimiter`.


class Request(NamedTuple):
    """A reason to look at a Job. Equal requests share one place in the queue, and one count of failures."""

    event: str
    action: str | None = None
    task: str | None = None
    exit_code: int | None = None
    job_uid: str | None = None
    version: int = 0


def _pod_request(how, pod, old):
    """Models `updatePod` and `deletePod` in pkg/controllers/job/job_controller_handler.go."""
    phase, code = pod["status"]["phase"], None
    if how == "DELETED":
        event = "PodEvicted"
    elif not old or phase == old["status"]["phase"] or phase not in ("Failed", "Succeeded"):
        return Request("PodChanged")
    elif phase == "Succeeded":
        event = "TaskCompleted"
    else:
        # A pod under deletion fails like any other. The code is that of the container whose name sorts first.
        first = (pod["status"].get("containerStatuses") or [{}])[0]
        event, code = "PodFailed", first.get("state", {}).get("terminated", {}).get("exitCode")
    version = int(pod["metadata"]["annotations"][manifests.VERSION])
    return Request(event, None, task_of(pod), code, manifests.job_of(pod)["uid"], version)


class Worker(Job):
    """A Job with its queue of requests."""

    def __init__(self, api, clock):
        super().__init__(api)
        self.clock, self.commands, self.seen = clock, [], {}
        self.due, self.failures = {}, Counter()  # Both are by request.

    def notice_pod(self, how, pod):
        uid = pod["metadata"]["uid"]
        old = self.pods.get(uid)
        self.due[_pod_request(how, pod, old)] = 0
        if how == "DELETED":
            self.pods.pop(uid, None)
        elif leaving(pod) or not (old and leaving(old)):  # Otherwise the news is older than our own deletion.
            self.pods[uid] = pod

    def _notice_the_rest(self):
        """Models `updateJob`, `updatePodGroup` and `processNextCommand` in job_controller_handler.go."""
        metadata = self.job["metadata"]
        marks = {"JobChanged": (metadata["uid"], metadata["generation"], phase_of(self.job))}
        if self.group and "phase" in self.group.get("status", {}):
            marks["GroupChanged"] = self.group["metadata"]["uid"], self.group["status"]["phase"]
        self.due |= {Request(event): 0 for event, mark in marks.items() if self.seen.get(event) != mark}
        self.seen |= marks
        while self.commands:
            action = self.commands.pop(0)
            self.due[Request("CommandIssued", action)] = 0
            message = f"Start to execute command {action}, and clean it up to make sure executed not more than once."
            self.api.event(self.job, "Normal", "CommandIssued", message)

    def _action(self, request):
        """Models `applyPolicies` in pkg/controllers/job/job_controller_util.go."""
        spec, version = self.job["spec"], self.job.get("status", {}).get("version", 0)
        if request.action or request.job_uid != self.job["metadata"]["uid"] or request.version < version:
            return request.action or SYNC
        task = next(task for task in spec["tasks"] if task["name"] == request.task)
        done = sum(task_of(pod) == request.task and pod["status"]["phase"] == "Succeeded" for pod in self.own_pods())
        if request.event == "TaskCompleted" and not 0 < task.get("replicas", 0) <= done:
            return SYNC
        for policy in task.get("policies", []) + spec.get("policies", []):
            by_code = request.exit_code and policy.get("exitCode") == request.exit_code
            if by_code or events_of(policy) & {request.event, "*"}:
                return policy["action"] if policy["action"] in PLAYED_ACTIONS and "timeout" not in policy else SYNC
        return SYNC

    def _next_request(self, started):
        self._notice_the_rest()
        ready = [request for request, due in self.due.items() if due <= started]
        # A sync fails a Job whose pods have all ended. In Volcano it seldom overtakes the policy, and here never.
        return min(ready, key=lambda request: self._action(request) == SYNC, default=None)

    def work(self, job, group, cluster):
        """Models `processNextReq` in pkg/controllers/job/job_controller.go."""
        self.job, self.group, self.cluster, started = job, group, cluster, self.clock()
        while request := self._next_request(started):
            action = self._action(request)
            if action != SYNC:
                logging.info("%s: %s, so %s", job["metadata"]["name"], request.event, action)
                self.api.event(job, "Normal", "ExecuteAction", f"Start to execute action {action} ")
            try:
                self.execute(action)
            except Exception as error:
                logging.warning("%s: %s failed: %s", job["metadata"]["name"], action, explain(error))
                self._failed(request, action)
                if action != SYNC:
                    return  # Nothing overtakes it before the next pass.
            else:
                del self.due[request], self.failures[request]

    def _failed(self, request, action):
        """Models `handleJobError` in pkg/controllers/job/job_controller.go. It gives up after 164 s."""
        if self.failures[request] < MAX_REQUEUES:
            self.due[request] = self.clock() + FIRST_DELAY * 2 ** self.failures[request]
            self.failures[request] += 1
            return
        del self.due[request]
        self.api.event(self.job, "Normal", "ExecuteAction", f"Job failed on action {action} for retry limit reached")
        self.execute("TerminateJob")


class JobController:
    def __init__(self, api, clock=time.monotonic):
        self.api, self.clock = api, clock
        self.workers = defaultdict(lambda: Worker(api, clock))  # By a Job's namespace and name.
        # The watches add to this. A list would miss a deleted pod that is Failed only for a moment.
        self.news = deque()

    def read_news(self):
        while self.news:
            how, thing = self.news.popleft()
            namespace, target = thing["metadata"]["namespace"], thing.get("target", {})
            if thing["kind"] == "Pod" and (owner := manifests.job_of(thing)):
                self.workers[namespace, owner["name"]].notice_pod(how, thing)
            elif how == "ADDED" and target.get("apiVersion") == GROUPS["Job"] and self.api.delete(thing):
                self.workers[namespace, target["name"]].commands.append(thing["action"])

    def work(self, cluster, guard):
        jobs = {identity(job): job for job in cluster.jobs if not leaving(job)}
        for key in self.workers.keys() - jobs.keys():
            del self.workers[key]
        for key, job in jobs.items():
            with guard(key):
                self.workers[key].work(job, cluster.groups.get((key[0], manifests.group_name(job))), cluster)

    def delays(self):
        """The seconds until each waiting request is due."""
        return [due - self.clock() for worker in self.workers.values() for due in worker.due.values()]
