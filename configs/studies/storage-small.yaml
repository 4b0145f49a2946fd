# Does storing the state in less memory cost loss? Compare each gap to full storage with the spread over the seeds.
title: Full, lean and compact storage on two CPU cores
output_dir: runs/studies/storage-small
seeds: [0, 1, 2]
baseline: Schedule-Free storage=full

optimizers:
  - name: RefinedSFAdamW
    label: Schedule-Free
    grid:
      storage: [full, lean, compact]

train:
  steps: 1000
  context: 64
  batch_tokens: 1024
  validate_every: 100
  save_every: 1000
  keep_last: 1
  optimizer: {lr: 3.0e-3, weight_decay: 0.1, warmup_steps: 40}
  model:
    config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 2}
  data:
    validation_tokens: 32768
