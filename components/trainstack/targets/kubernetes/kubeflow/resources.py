"""The Pulumi resources are those of every target on Kubernetes."""

from trainstack.targets.kubernetes.resources import job, queue, storage

__all__ = ["job", "queue", "storage"]
