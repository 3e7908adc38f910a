"""The most that a stack may hold. docs/stack-file.md has these in a table."""

MAX_RUNS = 10_000
MAX_NODES = 10_000
MAX_PER_NODE = 4096
"""GPUs, processes or CPUs."""

MAX_TEXT_BYTES = 120_000  # Linux refuses a single argument or variable of 128 KiB,
MAX_RUN_TEXT_BYTES = 1_000_000  # and 2 MiB of them all, with their pointers and the node's own environment.
MAX_WORDS = 50_000

MAX_FILE_BYTES = 64 * 2**20
MAX_FILE_VALUES = 1_000_000
MAX_FILE_DEPTH = 64
