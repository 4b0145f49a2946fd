# refined.yaml for two CPU cores, with a search over the learning rate at every point, and two seeds.
title: β1 and C in Schedule-Free AdamW on two CPU cores
output_dir: runs/studies/refined-small
seeds: [0, 1]
learning_rates: [1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 1.6e-2]

optimizers:
  - {name: AdamW, label: "AdamW, cosine", betas: [0.9, 0.95], schedule: cosine}
  - name: RefinedSFAdamW
    label: Schedule-Free
    betas: [0.95, 0.99]
    grid:
      beta1: [0.5, 0.9, 0.95, 0.98]
      decoupling_c: [null, 8, 32, 128, 512]  # null is the original method

train:
  steps: 300
  context: 64
  batch_tokens: 1024
  validate_every: 60
  save_every: 300
  keep_last: 1
  optimizer: {weight_decay: 0.1, warmup_steps: 30}
  model:
    config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 2}
  data:
    validation_tokens: 8192
