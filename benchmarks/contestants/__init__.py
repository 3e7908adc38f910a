"""Ordinary training scripts, which the built-in workloads are measured against. Each takes a workload's options."""
