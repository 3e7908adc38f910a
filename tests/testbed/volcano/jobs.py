"""What an action does to a Job in each phase: its pods, its PodGroup and its status."""

import json
import secrets
from collections import Counter

from kubernetes.client import ApiException

from . import manifests
from .api import explain, identity, leaving, now, omit_empty
from .manifests import TASK
from .resources import finished

SYNC = "SyncJob"
BEGINS = {
    "RestartJob": "Restarting",
    "TerminateJob": "Terminating",
    "AbortJob": "Aborting",
    "CompleteJob": "Completing",
}
ENDS = {"Terminating": "Terminated", "Aborting": "Aborted", "Completing": "Completed"}
COUNTS = ("pending", "running", "succeeded", "failed", "terminating", "unknown")


class SyncError(Exception):
    pass


def phase_of(job):
    return job.get("status", {}).get("state", {}).get("phase")


def task_of(pod):
    return pod["metadata"]["annotations"][TASK]


def _counts(pods):
    count, by_task = Counter(), {}
    for pod in pods:
        count["terminating" if leaving(pod) else pod["status"]["phase"].lower()] += 1
        if not leaving(pod):
            by_task.setdefault(task_of(pod), Counter())[pod["status"]["phase"]] += 1
    tasks = {task: {"phase": dict(phases)} for task, phases in by_task.items()}
    return {key: count[key] for key in COUNTS} | {"taskStatusCount": tasks}


# Each of the next four gives the phase that follows from a status, or None to stay.


def _after_pending(job, status):
    """Models `pendingState.Execute` in pkg/controllers/job/state/pending.go."""
    started = status["running"] + status["succeeded"] + status["failed"]
    return "Running" if started >= job["spec"].get("minAvailable", 0) else None


def _after_running(job, status):
    """Models `runningState.Execute` in pkg/controllers/job/state/running.go."""
    spec, size = job["spec"], len(manifests.members(job))
    gang = spec.get("minAvailable", 0)
    if not size:
        return None
    if status["succeeded"] >= spec.get("minSuccess", float("inf")):
        return "Completed"
    if status["succeeded"] + status["failed"] == size:
        least = {task["name"]: manifests.minimum(task) for task in spec["tasks"]}
        short = any(each["phase"].get("Succeeded", 0) < least[name] for name, each in status["taskStatusCount"].items())
        failed = (short and gang >= sum(least.values())) or status["succeeded"] < spec.get("minSuccess", gang)
        return "Failed" if failed else "Completed"
    return "Pending" if status["pending"] > size - gang else None


def _after_restarting(job, status):
    """Models `restartingUpdateStatus` in pkg/controllers/job/state/restarting.go."""
    if status["retryCount"] >= job["spec"]["maxRetry"]:
        return "Failed"
    return "Pending" if len(manifests.members(job)) - status["terminating"] >= status["minAvailable"] else None


def _after_ending(job, status):
    """Models `Execute` in terminating.go, aborting.go, completing.go and finished.go of pkg/controllers/job/state."""
    return None if status["terminating"] else ENDS.get(phase_of(job))


def _as_go_prints(error):
    """Volcano formats a refusal with `%#v`. That shows an address, so no two such messages are equal."""
    status = json.loads(error.body)
    return (
        '&errors.StatusError{ErrStatus:v1.Status{TypeMeta:v1.TypeMeta{Kind:"", APIVersion:""}, '
        'ListMeta:v1.ListMeta{SelfLink:"", ResourceVersion:"", Continue:"", RemainingItemCount:(*int64)(nil)}, '
        f'Status:"Failure", Message:{json.dumps(status["message"], ensure_ascii=False)}, '
        f'Reason:"{status.get("reason", "")}", '
        f"Details:(*v1.StatusDetails)(0xc000{secrets.token_hex(3)}), Code:{error.status}}}}}"
    )


class Job:
    """The Job of one name. The controller sets `job`, `group` and `cluster` before it executes anything."""

    def __init__(self, api):
        self.api, self.job, self.group, self.cluster = api, None, None, None
        self.pods = {}  # By uid, as the watch and our own requests left them.
        self.equipped = None  # The generation for which the PodGroup and the plugins' objects were made.

    def own_pods(self):
        uid = self.job["metadata"]["uid"]
        return [pod for pod in self.pods.values() if manifests.job_of(pod)["uid"] == uid]

    def execute(self, action):
        """Models `NewState` and each state's `Execute` in pkg/controllers/job/state."""
        phase = phase_of(self.job) or "Pending"
        if phase in ("Pending", "Running") and action in BEGINS:
            restart = action == "RestartJob"
            self._kill(lambda *_: BEGINS[action], keep_ended=not restart, retry=restart)
        elif phase in ("Pending", "Running"):
            self._sync(_after_pending if phase == "Pending" else _after_running)
        elif phase == "Restarting" and action == SYNC:
            self._sync(_after_restarting)
        elif phase == "Restarting":
            self._kill(_after_restarting, keep_ended=False)
        elif phase in ("Aborting", "Aborted") and action == "ResumeJob":
            self._kill(lambda *_: "Restarting", retry=True)
        else:
            self._kill(_after_ending)

    def _status(self):
        zeros = dict.fromkeys((*COUNTS, "version", "retryCount", "minAvailable"), 0)
        return zeros | {"taskStatusCount": {}} | self.job.get("status", {})

    def _write(self, status, phase):
        """A phase has one condition at most. Models `appendJobCondition` in job_controller_actions.go."""
        if phase:
            others = [each for each in status.get("conditions", []) if each["status"] != phase]
            status["state"] = {"phase": phase, "lastTransitionTime": now()}
            status["conditions"] = [*others, {"status": phase, "lastTransitionTime": now()}]
        self.api.set_status(self.job, omit_empty(status))

    def _delete(self, pod):
        if not leaving(pod):
            self.api.delete(pod)
            pod["metadata"]["deletionTimestamp"] = now()

    def _kill(self, next_phase, keep_ended=True, retry=False):
        """Models `killPods` in pkg/controllers/job/job_controller_actions.go."""
        status, pods = self._status(), self.own_pods()
        last_try = status["retryCount"] >= self.job["spec"]["maxRetry"] - 1
        for pod in pods:
            if not (finished(pod) and (keep_ended or last_try)):
                self._delete(pod)
        # The pods that stay are not counted, so a Job that has ended shows none as succeeded or failed.
        status |= _counts(filter(leaving, pods))
        status |= {"version": status["version"] + 1, "retryCount": status["retryCount"] + retry}
        if self.group:
            for thing in manifests.plugin_objects(self.job):
                self.api.delete(thing)
        self.equipped = None
        self._write(status, next_phase(self.job, status))
        if self.group:
            self.api.delete(self.group)
            self.group = None

    def _sync(self, next_phase):
        """Models `syncJob` in pkg/controllers/job/job_controller_actions.go."""
        spec = self.job["spec"]
        if spec["queue"] not in self.cluster.queues:
            raise SyncError(f"there is no queue {spec['queue']}")
        gang = {"minAvailable": spec.get("minAvailable", 0)}
        if not phase_of(self.job):
            self._write(gang, "Pending")
        self._equip()
        self._pass_on_condition()
        status = self._status()
        # Until the PodGroup is let in, the counts stay as they were. That is what keeps a Job in Restarting.
        if self.group.get("status", {}).get("phase", "Pending") != "Pending":
            self._provide_pods()
            status |= _counts(self.own_pods()) | gang
        phase = next_phase(self.job, status)
        if phase or status != self._status():
            self._write(status, phase or phase_of(self.job))

    def _equip(self):
        """Models `initiateJob` and `initOnJobUpdate` in job_controller_actions.go."""
        if self.group and self.equipped == self.job["metadata"]["generation"]:
            return
        for thing in manifests.plugin_objects(self.job):
            self._ensure(thing, "PluginError", "Execute plugin when job add failed")
        group = manifests.pod_group(self.job, self.cluster.priorities)
        self.group = self._ensure(group, "PodGroupError", "Failed to create PodGroup")
        self.equipped = self.job["metadata"]["generation"]

    def _ensure(self, thing, reason, words):
        try:
            return self.api.ensure(thing)
        except ApiException as error:
            self.api.event(self.job, "Warning", reason, f"{words}, err: {explain(error)}")
            raise

    def _pass_on_condition(self):
        """Models `recordPodGroupEvent` in job_controller_actions.go."""
        conditions = self.group.get("status", {}).get("conditions", [])
        latest = max(conditions, key=lambda each: each["lastTransitionTime"], default=None)
        if latest and latest["type"] != "Scheduled":
            message = f"PodGroup {':'.join(identity(self.job))} {latest['type'].lower()}, reason: {latest['message']}"
            self.api.event(self.job, "Warning", "PodGroupPending", message)

    def _provide_pods(self):
        """The part of `syncJob` that makes the missing pods, and deletes those beyond a task's replicas."""
        wanted = {manifests.pod_name(self.job, *member): member for member in manifests.members(self.job)}
        present, refusals = {pod["metadata"]["name"]: pod for pod in self.own_pods()}, []
        for name in [name for name in wanted if name not in present]:
            try:
                if made := self.api.create(manifests.pod(self.job, *wanted[name])):
                    self.pods[made["metadata"]["uid"]] = made
            except ApiException as error:
                refusals.append(f"failed to create pod {name}, err: {_as_go_prints(error)}")
        if refusals:
            self.api.event(self.job, "Warning", "FailedCreate", f"Error creating pods: [{' '.join(refusals)}]")
            raise SyncError(f"{len(refusals)} of its pods were refused")
        for name in present.keys() - wanted.keys():
            self._delete(present[name])
