# A script under `accelerate launch`, on two Slurm nodes. The excluded nodes' names are made up.
config:
  target: {kind: slurm}
  runs:
    regression:
      code: examples/accelerate
      script: train.py
      args: [--steps, 200, --out, "${{ output }}"]
      launcher: accelerate
      accelerate: {mixed_precision: bf16}
      gpus: 16
      gpus_per_node: 8
      cpus_per_node: 32
      time_limit: 1h
      slurm:
        exclude: [gpu7, gpu8]
