"""The provider's resource types for Kubeflow."""

from trainstack.targets.kubernetes.handlers import SHARED_HANDLERS, KubernetesRunHandler
from trainstack.targets.kubernetes.kubeflow.preflight import check_references, check_release
from trainstack.targets.kubernetes.kubeflow.scheduler import RUNTIMES, TRAINJOBS
from trainstack.targets.kubernetes.kubeflow.trainjob import TRAINER, job_objects
from trainstack.targets.kubernetes.names import Object
from trainstack.targets.kubernetes.objects import Generation
from trainstack.targets.kubernetes.preflight import Warn, check_strictly
from trainstack.targets.kubernetes.scheduler import KubernetesScheduler


class KubeflowRunHandler(KubernetesRunHandler):
    def build(self, generation: Generation) -> list[Object]:
        return job_objects(generation)

    def preflight(self, client: KubernetesScheduler, generation: Generation, warn: Warn) -> None:
        request, objects = generation.request, job_objects(generation)
        check_release(client, TRAINER)
        check_references(client, request, warn)
        if request["patched"]:
            check_strictly(client, *((TRAINJOBS, objects[-1]) if request["runtime"] else (RUNTIMES, objects[0])))


HANDLERS = {"Run": KubeflowRunHandler(), **SHARED_HANDLERS}
