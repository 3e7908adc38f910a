"""All of trainstack that runs on a compute node.

The node launcher imports this package on machines without PyTorch, so only the standard library may load from here.
"""

from trainstack_trainer.metrics import report

__all__ = ["report"]
