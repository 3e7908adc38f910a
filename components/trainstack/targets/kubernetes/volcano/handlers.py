"""The provider's resource types for Volcano."""

from trainstack.targets.kubernetes.handlers import SHARED_HANDLERS, KubernetesRunHandler
from trainstack.targets.kubernetes.names import Object
from trainstack.targets.kubernetes.objects import Generation
from trainstack.targets.kubernetes.preflight import Warn, check_strictly
from trainstack.targets.kubernetes.scheduler import KubernetesScheduler
from trainstack.targets.kubernetes.volcano.job import job_objects
from trainstack.targets.kubernetes.volcano.scheduler import JOBS
from trainstack.targets.kubernetes.volcano_cluster import check_gang


class VolcanoRunHandler(KubernetesRunHandler):
    def build(self, generation: Generation) -> list[Object]:
        return job_objects(generation)

    def preflight(self, client: KubernetesScheduler, generation: Generation, warn: Warn) -> None:
        check_gang(client, generation.request, warn)
        if generation.request["patched"]:
            job = job_objects(generation)[-1]
            # The webhook would refuse a queue that this plan has yet to create.
            elsewhere = {"queue": "default"} if generation.request["volcano"]["own_queue"] else {}
            check_strictly(client, JOBS, job | {"spec": job["spec"] | elsewhere})


HANDLERS = {"Run": VolcanoRunHandler(), **SHARED_HANDLERS}
