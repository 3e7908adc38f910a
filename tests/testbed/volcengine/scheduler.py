"""Takes jobs from Queueing to their end, and retries them."""

import copy
import time
from dataclasses import dataclass, field

from tests.testbed.volcengine import catalogue, replicas
from tests.testbed.volcengine.protocol import new_id, now

GRACE_SECONDS = 35


@dataclass
class Run:
    """What the platform knows about a job but does not show."""

    created: float = field(default_factory=time.monotonic)
    replicas: list = field(default_factory=list)
    started: float = 0
    kill_at: float = 0
    ending: dict = field(default_factory=dict)  # The status that follows Stopping
    ended: float | None = None  # Set while a retry is due


def _set_status(job, **status):
    job["Status"].update(status)
    job["UpdateTime"] = now()


def _rank(job):
    return job["ResourceConfig"].get("Preemptible", False), -job["ResourceConfig"]["Priority"]


class Scheduler:
    def __init__(self, jobs, queues, scratch):
        self.jobs, self.runs, self._queues, self._scratch = jobs, {}, queues, scratch

    def submit(self, config, retried_times=0):
        job = copy.deepcopy(config) | {"Id": new_id("t"), "CreateTime": now(), "UpdateTime": now()}
        job |= {"LatestRetriedId": "", "StopReason": ""}
        job["Status"] = {"State": "Queueing", "Message": "", "RetriedTimes": retried_times}
        self.runs[job["Id"]] = Run()
        self.jobs[job["Id"]] = job
        self._explain_wait(job, self._queues.get({"Id": job["ResourceConfig"]["ResourceQueueId"]}))
        return job

    def stop(self, job, state, message, trigger=""):
        run = self.runs[job["Id"]]
        run.ending = {"State": state, "Message": message, "RetryTrigger": trigger}
        if not run.replicas:
            self._end(job, run)
        elif job["Status"]["State"] != "Stopping":
            run.kill_at = time.monotonic() + GRACE_SECONDS
            _set_status(job, State="Stopping", Message=message)
            for replica in run.replicas:
                replica.terminate()

    def drop(self, identifier):
        for replica in self.runs.pop(identifier).replicas:
            replica.kill()
        self.jobs.pop(identifier, None)

    def tick(self):
        for job in list(self.jobs.values()):
            run, state = self.runs[job["Id"]], job["Status"]["State"]
            if state == "Deploying":
                run.replicas.extend(replicas.launch(job, self._scratch))
                run.started = time.monotonic()
                _set_status(job, State="Running", StartTime=now())
            elif state == "Running":
                self._watch(job, run)
            elif state == "Stopping":
                self._wind_down(job, run)
            elif run.ended and time.monotonic() >= run.ended + job["RetryConfig"].get("IntervalSeconds", 0):
                run.ended = None
                self._retry(job)
        for queue in self._queues.documents.values():
            self._place(queue)

    def _place(self, queue):
        self._queues.account(queue)
        waiting = [job for job in self._queues.jobs_in(queue) if job["Status"]["State"] == "Queueing"]
        for job in sorted(waiting, key=_rank):
            if not self._explain_wait(job, queue):
                _set_status(job, State="Deploying")
                self._queues.account(queue)
            elif job["ResourceConfig"].get("ResourceReservation"):
                break

    @staticmethod
    def _explain_wait(job, queue):
        needed, idle = catalogue.demand(job), queue["QuotaIdle"]
        job["Status"]["Message"] = "; ".join(
            f"Insufficient {name} quota in the queue: {needed[key]:g} requested, {idle[key]:g} idle"
            for key, name in (("GpuCount", "GPU"), ("Cpu", "CPU"))
            if key in idle and needed[key] > idle[key]
        )
        return job["Status"]["Message"]

    def _watch(self, job, run):
        codes = {replica.document["Name"]: replica.poll() for replica in run.replicas}
        limit = job["ResourceConfig"].get("MaxRuntimeSeconds")
        if failed := next((name for name, code in codes.items() if code), None):
            self.stop(job, "Failed", f"The instance {failed} exited with code {codes[failed]}", "Failed")
        elif None not in codes.values():
            run.ending = {"State": "Completed"}
            self._end(job, run)
        elif limit and time.monotonic() - run.started >= limit:
            job["StopReason"] = "The job reached its maximum runtime"
            self.stop(job, "Stopped", job["StopReason"])

    def _wind_down(self, job, run):
        if time.monotonic() >= run.kill_at:
            for replica in run.replicas:
                replica.kill()
        if None not in [replica.poll() for replica in run.replicas]:
            self._end(job, run)

    @staticmethod
    def _end(job, run):
        _set_status(job, **run.ending, EndTime=now())
        retry = job.get("RetryConfig", {})
        tries_left = job["Status"]["RetriedTimes"] < retry.get("MaxRetryTimes", 0)
        if tries_left and run.ending.get("RetryTrigger") in retry.get("Triggers", []):
            run.ended = time.monotonic()

    def _retry(self, job):
        if job["ResourceConfig"]["ResourceQueueId"] not in self._queues.documents:
            return
        first = job["InitialId"] or job["Id"]
        earlier = [other for other in self.jobs.values() if first in (other["Id"], other["InitialId"])]
        successor = self.submit(job | {"InitialId": first}, job["Status"]["RetriedTimes"] + 1)
        for other in earlier:
            other["LatestRetriedId"] = successor["Id"]
