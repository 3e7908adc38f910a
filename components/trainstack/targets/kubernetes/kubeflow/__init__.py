"""Kubeflow Trainer's TrainJobs, under Kueue's queues."""
