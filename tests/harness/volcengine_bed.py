"""The stand-in for Volcengine's service, behind the real SDK."""

import contextlib

from tests.harness.bed import Bed


class VolcengineBed(Bed):
    def __init__(self, folder):
        from tests.testbed.volcengine.service import Service

        super().__init__(folder)
        self._open = contextlib.ExitStack()
        self.service = self._open.enter_context(Service(self.shared))
        self.server = self.service.endpoint
        self.environment = {"VOLC_AK": self.service.access_key, "VOLC_SK": self.service.secret_key}

    def config(self):
        service = self.service
        target = {"kind": "volcengine", "endpoint": service.endpoint, "zone": service.zone, "queue": "shared"}
        return {
            "target": target | {"resource_group": service.postpaid_group},
            "storage": {"shared": {"kind": "vepfs", "id": service.vepfs_id, "mount": str(self.shared)}},
            "defaults": {
                "image": "example.cr.volces.com/ml/train:1",
                "mounts": "shared",
                "gpu_type": "A100",
                "volcengine": {"retry_interval": 1},
            },
        }

    def hidden_gpus(self, number):
        return {"volcengine": {"instance_type": {4: "ml.pni2.14xlarge"}[number]}}

    def objects(self):
        return sorted({*self.service.jobs, *self.service.queues} - {self.service.queue_id})

    def forget(self):
        self.service.forget()

    vanish = forget

    def preempt(self):
        self.service.reclaim()

    def unreachable(self):
        return self.service.outage()

    def close(self):
        self._open.close()
