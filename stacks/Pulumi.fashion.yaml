# The built-in CNN on Fashion-MNIST, on two ranks of this machine's CPU.
# It reads Debian's dataset-fashion-mnist if that is installed, and else downloads 30 MB into the output folder.
config:
  runs:
    fashion:
      trainer:
        workload: fashion-mnist
        epochs: 3
      processes_per_node: 2
      time_limit: 15m
      wait: completed
