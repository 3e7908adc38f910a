# Three learning rates, two at a time, and then a run that is given their folders.
config:
  target: {kind: local, emulate_gpus: 2}
  queues:
    research: {gpus: 2, price_per_gpu_hour: 2.5}
  runs:
    train:
      trainer: {workload: llama, lr: "${{ lr }}"}
      sweep: {lr: [0.001, 0.003, 0.01]}
      queue: research
      gpus: 1
      time_limit: 30m
    collect:
      after: [train]
      command: [du, -sh, "${{ runs.train.output }}"]
      time_limit: 5m
      wait: completed
