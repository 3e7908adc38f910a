# A Llama of 1B parameters under nanotron, on the two Slurm nodes that its degrees need. The paths are made up.
# docs/nanotron.md names the commit and the libraries that the checkout needs. The token folder comes from datatrove,
# with this very tokenizer, whose size is `vocab`, and holds the 5.3B tokens that the run reads.
config:
  target: {kind: slurm}
  runs:
    llama:
      workdir: /shared/nanotron
      python: /shared/nanotron/.venv/bin/python
      nanotron:
        model: {size: 1b, vocab: 49152}
        parallel: {dp: 8, tp: 2}
        sequence_length: 4096
        micro_batch: 2
        accumulation: 8
        steps: 10000
        lr: 0.0003
        dataset_folder: /shared/tokens/web
        tokenizer: HuggingFaceTB/SmolLM2-135M
        checkpoint_every: 500
        sanity_checks: false
      time_limit: 1d
      retries: 2
      slurm: {exclusive: true}
