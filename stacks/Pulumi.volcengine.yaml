# A point-cloud trainer that starts its own workers. Its code and interpreter are already on vePFS. The ids are made up.
config:
  target: {kind: volcengine, region: cn-beijing, zone: cn-beijing-a}
  queues:
    perception: {existing: q-20260101000000-abcde}
  storage:
    vepfs: {kind: vepfs, id: vepfs-example, sub_path: perception, mount: /vepfs}
  runs:
    segmentation:
      workdir: /vepfs/code/pointcloud
      python: /vepfs/envs/pointcloud/bin/python
      script: tools/train.py
      launcher: none
      args:
        - --config-file=configs/scannet/semseg.py
        - --num-gpus=${{ processes_per_node }}
        - --num-machines=${{ num_nodes }}
        - --machine-rank=${{ node_rank }}
        - --dist-url=tcp://${{ master_addr }}:${{ master_port }}
        - --options
        - save_path=${{ output }}
      env: {TORCH_HOME: /vepfs/cache/torch, CUDA_HOME: /usr/local/cuda}
      image: example-cn-beijing.cr.volces.com/perception/pointcloud:1.4
      queue: perception
      mounts: [vepfs]
      nodes: 2
      gpus_per_node: 8
      gpu_type: A800
      priority: 4
      time_limit: 2d
      retries: 1
