"""The settings of `kind: volcano`, and what it cannot run."""

from collections.abc import Iterator
from typing import Literal

from trainstack.common.errors import Problem
from trainstack.planning.plan import RunPlan
from trainstack.spec.parsing import options
from trainstack.targets.kubernetes.names import CONTAINER, Object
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
        added = options(RunOptions, run.spec.kubernetes).pod_patch.get("containers")
        for name in (each.get("name") for each in added if isinstance(each, dict)) if isinstance(added, list) else ():
            if isinstance(name, str) and name < CONTAINER:
                cause = f"Volcano reads the exit code of the first container by name, which is `{name}`"
                message = f"{cause}, so a run at its time limit is retried. Give it a name after `{CONTAINER}`."
                yield Problem(("kubernetes", "pod_patch"), message, warning=True)
