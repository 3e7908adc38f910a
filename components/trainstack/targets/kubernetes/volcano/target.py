"""The settings of `kind: volcano`, and what it cannot run."""

from collections.abc import Iterator
from typing import Literal

from trainstack.common.errors import Problem
from trainstack.planning.plan import RunPlan
from trainstack.spec.parsing import options
from trainstack.targets.kubernetes.names import Object
from trainstack.targets.kubernetes.objects import Generation, JobRequest
from trainstack.targets.kubernetes.options import RunOptions
from trainstack.targets.kubernetes.queueing import Queueing
from trainstack.targets.kubernetes.target import KubernetesTarget
from trainstack.targets.kubernetes.volcano import job
from trainstack.targets.kubernetes.volcano_queues import VolcanoQueueing


class VolcanoTarget(KubernetesTarget):
    kind: Literal["volcano"] = "volcano"
    scheduler: Literal["volcano"] = "volcano"

    @property
    def queueing(self) -> Queueing:
        return VolcanoQueueing(self)

    def job_request(self, run: RunPlan) -> JobRequest:
        request = super().job_request(run)
        request["manifest"]["limits"] = {"seconds": request["time_limit"], "retries": request["retries"]}
        return request

    def job_objects(self, generation: Generation) -> list[Object]:
        return job.job_objects(generation)

    def check_run(self, run: RunPlan) -> Iterator[Problem]:
        yield from super().check_run(run)
        if runtime := options(RunOptions, run.spec.kubernetes).runtime:
            message = "Volcano has no runtimes, so it is not used." + ("" if run.spec.image else " Give an `image`.")
            yield Problem(("kubernetes", "runtime"), message, runtime, warning=bool(run.spec.image))
