"""Reads Volcano's Jobs and their PodGroups."""

from collections.abc import Sequence

from trainstack.common.errors import count
from trainstack.runs.model import Handle
from trainstack.runs.scheduler import Warn
from trainstack.runs.status import State, Status
from trainstack.targets.kubernetes import pods
from trainstack.targets.kubernetes.names import Object
from trainstack.targets.kubernetes.objects import Generation
from trainstack.targets.kubernetes.preflight import check_strictly, check_surroundings
from trainstack.targets.kubernetes.scheduler import KubernetesScheduler
from trainstack.targets.kubernetes.volcano.job import BATCH, job_objects
from trainstack.targets.kubernetes.volcano_cluster import QUEUE_KINDS, check_gang, held_gang

JOBS = (BATCH, "jobs")


def _phase(job: Object) -> str:
    return str(job.get("status", {}).get("state", {}).get("phase", "Pending"))


class VolcanoScheduler(KubernetesScheduler):
    job_kinds = (JOBS,)
    queue_kinds = QUEUE_KINDS

    def job_objects(self, generation: Generation) -> list[Object]:
        return job_objects(generation)

    def preflight(self, generation: Generation, warn: Warn) -> None:
        check_surroundings(self, generation.request, warn)
        check_gang(self, generation.request, warn)
        if generation.request["patched"]:
            job = job_objects(generation)[-1]
            # The webhook would refuse a queue that this plan has yet to create.
            elsewhere = {"queue": "default"} if generation.request["volcano"]["own_queue"] else {}
            check_strictly(self, JOBS, job | {"spec": job["spec"] | elsewhere})

    def is_live(self, job: Object) -> bool:
        return _phase(job) not in ("Completed", "Failed", "Terminated", "Aborted")

    def describe_job(self, handle: Handle, job: Object, job_pods: Sequence[Object]) -> Status:
        phase, failure = _phase(job), pods.first_failure(job_pods)
        if phase == "Completed":
            return Status(State.COMPLETED)
        if phase == "Failed" or (phase == "Terminated" and failure):
            tries = count(job["spec"]["maxRetry"], "attempt")
            gone = f"a pod was evicted or killed in the last of {tries}, and Volcano has deleted it"
            return Status(State.FAILED, failure or gone)
        if not self.is_live(job):
            return Status(State.CANCELLED, f"it was {phase.lower()} from outside")
        if phase in ("Completing", "Terminating", "Aborting"):
            return Status(State.RUNNING, failure or "")
        group = f"{job['metadata']['name']}-{job['metadata']['uid']}"
        return (phase == "Pending" and held_gang(self, group)) or self.starting(handle, job, job_pods)

    def creation_trouble(self, job: Object) -> str:
        message = super().creation_trouble(job)
        return "" if "PodGroup" in message else message  # That it once waited for its queue is no longer news.
