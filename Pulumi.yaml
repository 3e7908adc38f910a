name: experiments
description: Training runs, one stack for each experiment
runtime: {name: python, options: {toolchain: pip}}  # Else a uv.lock or poetry.lock above decides the Python.
main: stacks
stackConfigDir: stacks
backend: {url: "file://.?metadata=skip"}  # The state is in .pulumi/. PULUMI_BACKEND_URL chooses another backend.
plugins:
  providers:
    - {name: trainstack, path: stacks/plugins}
