# A researcher's stack, on the queue and the claim that Pulumi.platform.yaml made. It needs rights in one namespace only.
config:
  target: {kind: kubeflow, namespace: vision}
  queues:
    gpus: {existing: gpus}
  storage:
    ours: {kind: pvc, existing: shared, sub_path: vision, mount: /work}
    corpora: {kind: pvc, existing: shared, sub_path: corpora, mount: /corpora, read_only: true}
  runs:
    llama:
      trainer: {workload: llama, dtype: bfloat16, model: 160m, data: /corpora/books, sequence_length: 1024, steps: 5000, lr: 0.0006}
      image: pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime
      queue: gpus
      mounts: [ours, corpora]
      nodes: 2
      gpus_per_node: 8
      memory_per_node: 256Gi
      time_limit: 12h
      retries: 2
      kubernetes: {shm: 32Gi}
