"""Volcano's job controller: phases, pods and policies."""

import logging
from collections import Counter

from kubernetes.client import ApiException

from . import manifests
from .admission import PLAYED_ACTIONS, events_of
from .api import explain, leaving, now, omit_empty
from .manifests import TASK, VERSION
from .resources import finished

BEGINS = {
    "RestartJob": "Restarting",
    "TerminateJob": "Terminating",
    "AbortJob": "Aborting",
    "CompleteJob": "Completing",
}
ENDS = {"Terminating": "Terminated", "Aborting": "Aborted", "Completing": "Completed"}


def _phase(job):
    return job.get("status", {}).get("state", {}).get("phase")


def _task_of(pod):
    return pod["metadata"]["annotations"][TASK]


def _succeeded(task, pods):
    return sum(_task_of(pod) == task["name"] and pod["status"]["phase"] == "Succeeded" for pod in pods)


def _exit_code(pod):
    """Volcano looks at the first container only."""
    containers = pod["status"].get("containerStatuses") or [{}]
    return containers[0].get("state", {}).get("terminated", {}).get("exitCode")


def _action(job, task_name, event, code):
    task = next(task for task in job["spec"]["tasks"] if task["name"] == task_name)
    for policy in task.get("policies", []) + job["spec"].get("policies", []):
        if events_of(policy) & {event, "*"} or (code and policy.get("exitCode") == code):
            return policy["action"] if policy["action"] in PLAYED_ACTIONS and "timeout" not in policy else None
    return None


def _phase_by_pods(job, pods):
    spec, count = job["spec"], Counter(pod["status"]["phase"] for pod in pods)
    gang, ended = spec.get("minAvailable", 0), count["Succeeded"] + count["Failed"]
    started = count["Running"] + ended >= gang
    if _phase(job) == "Pending":
        return "Running" if started else "Pending"
    if count["Succeeded"] >= spec.get("minSuccess", float("inf")):
        return "Completed"
    if 0 < len(manifests.members(job)) == ended:
        by_task = gang >= sum(map(manifests.minimum, spec["tasks"]))
        short = by_task and any(_succeeded(task, pods) < manifests.minimum(task) for task in spec["tasks"])
        return "Failed" if short or count["Succeeded"] < spec.get("minSuccess", gang) else "Completed"
    return "Running" if started else "Pending"


class JobController:
    def __init__(self, api):
        self.api = api
        self.expected = {}  # By a job's uid, the pods of its present attempt: from uid to task.
        self.equipped = {}  # By a job's uid, the generation for which its plugins' objects were made.

    def sync(self, job, pods, group):
        if leaving(job):
            return
        if not _phase(job):
            self._report(job, "Pending", pods)
        if _phase(job) not in ("Pending", "Running"):
            self._wind_down(job, pods, group)
            return
        version = job["status"].get("version", 0)
        current = [pod for pod in pods if pod["metadata"]["annotations"][VERSION] == str(version) and not leaving(pod)]
        for task, event, code in self._events(job, current):
            if action := _action(job, task, event, code):
                logging.info("%s: %s, so %s", job["metadata"]["name"], event, action)
                retries = job["status"].get("retryCount", 0) + (action == "RestartJob")
                self._report(job, BEGINS[action], pods, retryCount=retries, version=version + 1)
                self.api.event(job, "Normal", "ExecuteAction", f"Start to execute action {action} ")
                self._wind_down(job, pods, group)
                return
        self.expected[job["metadata"]["uid"]] = {pod["metadata"]["uid"]: _task_of(pod) for pod in current}
        self._report(job, _phase_by_pods(job, current), pods)
        if _phase(job) in ("Pending", "Running"):
            self._provide(job, pods, group)

    def _events(self, job, pods):
        present = {pod["metadata"]["uid"] for pod in pods}
        for pod in pods:
            if pod["status"]["phase"] == "Failed":
                yield _task_of(pod), "PodFailed", _exit_code(pod)
        for uid, task in self.expected.get(job["metadata"]["uid"], {}).items():
            if uid not in present:
                yield task, "PodEvicted", None
        for task in job["spec"]["tasks"]:
            if 0 < task.get("replicas", 0) <= _succeeded(task, pods):
                yield task["name"], "TaskCompleted", None

    def _provide(self, job, pods, group):
        uid, generation = job["metadata"]["uid"], job["metadata"]["generation"]
        if self.equipped.get(uid) != generation or not group:
            for thing in manifests.plugin_objects(job):
                self._make(job, thing, "PluginError")
            self.api.ensure(manifests.pod_group(job))
            self.equipped[uid] = generation
        status = (group or {}).get("status", {})
        if status.get("phase", "Pending") == "Pending":
            for condition in status.get("conditions", []):
                if condition["type"] == "Unschedulable":
                    name = f"{job['metadata']['namespace']}:{job['metadata']['name']}"
                    message = f"PodGroup {name} unschedule,reason: {condition['message']}"
                    self.api.event(job, "Warning", "PodGroupPending", message)
            return
        missing = {manifests.pod_name(job, *member): member for member in manifests.members(job)}
        for pod in pods:
            if not missing.pop(pod["metadata"]["name"], None):
                self.expected[uid].pop(pod["metadata"]["uid"], None)
                self.api.delete(pod)
        for task, index in missing.values():
            made = self._make(job, manifests.pod(job, task, index), "FailedCreate")
            self.expected[uid][made["metadata"]["uid"]] = task["name"]

    def _make(self, job, thing, reason):
        try:
            return self.api.create(thing, ignore=()) if thing["kind"] == "Pod" else self.api.ensure(thing)
        except ApiException as error:
            self.api.event(job, "Warning", reason, f"Error creating {thing['kind'].lower()}s: {explain(error)}")
            raise

    def _wind_down(self, job, pods, group):
        phase, uid = _phase(job), job["metadata"]["uid"]
        self.expected.pop(uid, None)
        doomed = [pod for pod in pods if phase == "Restarting" or not finished(pod)]
        for pod in doomed:
            if not leaving(pod):
                self.api.delete(pod)
                pod["metadata"]["deletionTimestamp"] = now()
        if group:
            for thing in (*manifests.plugin_objects(job), group):
                self.api.delete(thing)
        self.equipped.pop(uid, None)
        if phase == "Restarting" and job["status"]["retryCount"] >= job["spec"]["maxRetry"]:
            self._report(job, "Failed", pods)
        elif phase == "Restarting" and not doomed:
            # Volcano raises the version at each pass over the pods, so it does not count attempts.
            self._report(job, "Pending", pods, version=job["status"]["version"] + 1)
        else:
            self._report(job, phase if doomed else ENDS.get(phase, phase), pods)

    def _report(self, job, phase, pods, **changes):
        status = job.get("status", {}) | changes | {"minAvailable": job["spec"].get("minAvailable")}
        count = Counter("terminating" if leaving(pod) else pod["status"]["phase"].lower() for pod in pods)
        status |= {key: count[key] for key in ("pending", "running", "succeeded", "failed", "terminating", "unknown")}
        by_task = {}
        for pod in pods:
            if not leaving(pod):
                by_task.setdefault(_task_of(pod), Counter())[pod["status"]["phase"]] += 1
        status["taskStatusCount"] = {task: {"phase": dict(phases)} for task, phases in by_task.items()}
        if phase != _phase(job):
            status["state"] = {"phase": phase, "lastTransitionTime": now()}
            status["conditions"] = [*status.get("conditions", []), {"status": phase, "lastTransitionTime": now()}]
        self.api.set_status(job, omit_empty(status))
