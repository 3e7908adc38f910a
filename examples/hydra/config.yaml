steps: 1000
save_every: 200
resume: null
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
