runtime: {name: python, options: {toolchain: pip}}  # Else a uv.lock or poetry.lock above decides the Python.
version: 1.0.0
description: GPU quotas and other rules for training runs
