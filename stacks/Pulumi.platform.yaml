# A platform engineer's stack: two teams share 24 GPUs and one vePFS. The ids are made up.
# Each team's namespace gets a queue `gpus` and a claim `shared`. Pulumi.team.yaml uses them.
config:
  target:
    kind: kubeflow
    gpu_types:
      H100:
        node_labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  queues:
    vision:
      gpus: 16
      gpu_type: H100
      priorities: {urgent: 100}
      kubernetes: {namespace: vision, name: gpus, cohort: lab, borrow: 8, reclaim: any, preemption: lower_priority}
    speech:
      gpus: 8
      gpu_type: H100
      kubernetes: {namespace: speech, name: gpus, cohort: lab, borrow: 8, lend: 4, reclaim: any}
  storage:
    vision:
      kind: vepfs
      id: vepfs-example
      mount: /shared
      kubernetes: &vepfs
        namespace: vision
        name: shared
        mount_service_id: mount-example
        security_group_id: sg-example
        hosts_secret: kube-system/vepfs-hosts
    speech:
      kind: vepfs
      id: vepfs-example
      mount: /shared
      kubernetes: {<<: *vepfs, namespace: speech}
