# Three scripts that know nothing of trainstack, each on two "nodes" of this machine. Each shows its curve, and goes on
# from its checkpoint after a failure. They need transformers, accelerate, lightning and hydra-core.
config:
  target: {kind: local}
  runs:
    transformers:
      code: examples/transformers
      script: train.py
      args: [--model, sentence-transformers/all-MiniLM-L6-v2, --output_dir, "${{ output }}", --max_steps, 30,
             --logging_steps, 2, --save_steps, 10, --eval_strategy, steps, --eval_steps, 10]
      nodes: 2
      retries: 1
      resume:
        if_exists: "${{ output }}/checkpoint-*"
        args: [--resume_from_checkpoint, "${{ checkpoint }}"]
    lightning:
      code: examples/lightning
      script: train.py
      args: [--nodes, "${{ num_nodes }}", --devices, "${{ processes_per_node }}"]
      nodes: 2
      retries: 1
      resume:
        if_exists: lightning_logs/*/checkpoints/*.ckpt
        args: [--checkpoint, "${{ checkpoint }}"]
    hydra:
      code: examples/hydra
      script: train.py
      args: [optimizer.lr=0.003]
      nodes: 2
      retries: 1
      resume:
        if_exists: model.pt
        args: [resume=model.pt]
      metrics:
        patterns: ['update (?P<step>\d+): squared error (?P<loss>\S+)']
