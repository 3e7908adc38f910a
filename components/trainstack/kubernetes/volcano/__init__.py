"""Volcano's queues and gangs, which serve its own Jobs and Kubeflow's TrainJobs alike."""
