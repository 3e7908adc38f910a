# A Python function as a TrainJob on two nodes, in a Kueue queue that this stack creates.
config:
  target: {kind: kubeflow, namespace: default}
  queues:
    research: {gpus: 2, cpus: 8, memory: 32Gi}
  storage:
    work: {kind: pvc, size: 10Gi, mount: /work}
  runs:
    fashion:
      code: examples/fashion
      function: cnn:train
      params: {data: /work/fashion-mnist, epochs: 3}
      image: pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime
      queue: research
      mounts: [work]
      nodes: 2
      gpus_per_node: 1
      cpus_per_node: 2
      memory_per_node: 8Gi
      time_limit: 1h
      retries: 1
      wait: completed
