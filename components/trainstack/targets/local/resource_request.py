"""What a job on this machine asks for."""

import json

from trainstack.planning.resource_request import ResourceRequest, with_manifest, with_visible_devices
from trainstack.runs.model import JobDefinition
from trainstack.targets.local.spool import LocalRequest


def resource_request(job: JobDefinition) -> ResourceRequest:
    """Emulated GPUs count, and so does the image, so that a rehearsal meets the same rules as the real run."""
    request = LocalRequest.load(json.loads(job.request))
    asked = ResourceRequest(
        gpus=request.gpus,
        gpu_type=job.scheduling.gpu_type,
        queue=request.queue,
        seconds=job.scheduling.limit_seconds,
        retries=job.scheduling.retries,
        priority=request.priority or None,
        images=[job.spec["image"]] if "image" in job.spec else [],
    )
    return with_visible_devices(with_manifest(asked, request.manifest), request.manifest)
