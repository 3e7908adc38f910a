"""What a run on Kubeflow asks for."""

from trainstack.targets.kubernetes.resource_request import run_resources as resources

__all__ = ["resources"]
