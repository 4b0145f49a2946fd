# sophia.yaml for two CPU cores, with a search over the learning rate, three seeds and two more baselines.
title: Sophia and its variants on two CPU cores
output_dir: runs/studies/sophia-small
seeds: [0, 1, 2]
learning_rates: [1.25e-4, 2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 1.6e-2]

optimizers:
  - {name: AdamW, betas: [0.9, 0.999]}
  - {name: AdamW, label: "AdamW, cosine", betas: [0.9, 0.999], schedule: cosine}
  - {name: StableAdamW}
  - {name: Sophia}
  - {name: SophiaGPlus, label: SophiaG+}
  - {name: RefinedSFAdamW, label: Original Schedule-Free, kwargs: {decoupling_c: null}}
  - {name: RefinedSFAdamW, label: Refined Schedule-Free}

train:
  steps: 500
  context: 64
  batch_tokens: 1024
  validate_every: 50
  save_every: 500
  keep_last: 1
  optimizer: {weight_decay: 0.1, warmup_steps: 50}
  model:
    config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 2}
  data:
    validation_tokens: 16384
