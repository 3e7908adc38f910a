"""The provider's resource types for Kubeflow."""

from trainstack.kubernetes.client import KubernetesClient
from trainstack.kubernetes.handlers import SHARED_HANDLERS, KubernetesRunHandler
from trainstack.kubernetes.names import Object
from trainstack.kubernetes.objects import Generation
from trainstack.kubernetes.preflight import Warn, check_strictly
from trainstack.targets.kubeflow.client import RUNTIMES, TRAINJOBS
from trainstack.targets.kubeflow.preflight import check_references, check_release
from trainstack.targets.kubeflow.trainjob import TRAINER, job_objects


class KubeflowRunHandler(KubernetesRunHandler):
    def build(self, generation: Generation) -> list[Object]:
        return job_objects(generation)

    def preflight(self, client: KubernetesClient, generation: Generation, warn: Warn) -> None:
        request, objects = generation.request, job_objects(generation)
        check_release(client, TRAINER)
        check_references(client, request, warn)
        if request["patched"]:
            check_strictly(client, *((TRAINJOBS, objects[-1]) if request["runtime"] else (RUNTIMES, objects[0])))


HANDLERS = {"Run": KubeflowRunHandler(), **SHARED_HANDLERS}
