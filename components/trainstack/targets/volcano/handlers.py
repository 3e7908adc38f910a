"""The provider's resource types for Volcano."""

from trainstack.kubernetes.client import KubernetesClient
from trainstack.kubernetes.handlers import SHARED_HANDLERS, KubernetesRunHandler
from trainstack.kubernetes.names import Object
from trainstack.kubernetes.objects import Generation
from trainstack.kubernetes.preflight import Warn, check_strictly
from trainstack.kubernetes.volcano.cluster import check_gang
from trainstack.targets.volcano.client import JOBS
from trainstack.targets.volcano.job import job_objects


class VolcanoRunHandler(KubernetesRunHandler):
    def build(self, generation: Generation) -> list[Object]:
        return job_objects(generation)

    def preflight(self, client: KubernetesClient, generation: Generation, warn: Warn) -> None:
        check_gang(client, generation.request, warn)
        if generation.request["patched"]:
            job = job_objects(generation)[-1]
            # The webhook would refuse a queue that this plan has yet to create.
            elsewhere = {"queue": "default"} if generation.request["volcano"]["own_queue"] else {}
            check_strictly(client, JOBS, job | {"spec": job["spec"] | elsewhere})


HANDLERS = {"Run": VolcanoRunHandler(), **SHARED_HANDLERS}
