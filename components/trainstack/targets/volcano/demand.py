"""What a run on Volcano asks for."""

from trainstack.kubernetes.demand import run_demand as demand

__all__ = ["demand"]
