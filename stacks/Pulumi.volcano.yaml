# A gang of two nodes in a Volcano queue, with vePFS, as on a Volcengine Kubernetes cluster. The ids are made up.
config:
  target: {kind: volcano, namespace: default}
  queues:
    pretraining:
      gpus: 16
      kubernetes: {weight: 2, deserved: 16, guaranteed: 8, reclaimable: false}
  storage:
    vepfs:
      kind: vepfs
      id: vepfs-example
      mount: /vepfs
      kubernetes:
        mount_service_id: mount-example
        security_group_id: sg-example
        hosts_secret: kube-system/vepfs-hosts
  runs:
    llama:
      trainer: {workload: llama, dtype: bfloat16, model: 410m, data: /vepfs/corpora/books, sequence_length: 2048, steps: 10000, lr: 0.0003}
      image: pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime
      queue: pretraining
      mounts: [vepfs]
      nodes: 2
      gpus_per_node: 8
      memory_per_node: 512Gi
      priority: 10
      time_limit: 1d
      retries: 3
      kubernetes:
        shm: 64Gi
        resources: {vke.volcengine.com/rdma: 4}
        network_topology: soft
