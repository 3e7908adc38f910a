"""Limits on the size of a stack. docs/stack-file.md lists them."""

MAX_RUNS = 10_000
PRACTICAL_SEPARATE_POINTS = 100
"""How many points with a resource each Pulumi handles well, as on Kubernetes. docs/benchmarks.md has the figures."""
MAX_NODES = 10_000
MAX_PER_NODE = 4096
"""The most GPUs, processes or CPUs on one node."""

MAX_TEXT_BYTES = 120_000  # Linux refuses a single argument or variable of 128 KiB,
MAX_RUN_TEXT_BYTES = 1_000_000  # and 2 MiB of them all, with their pointers and the node's own environment.
MAX_WORDS = 50_000

MAX_FILE_BYTES = 64 * 2**20
MAX_FILE_VALUES = 1_000_000
MAX_FILE_DEPTH = 64
