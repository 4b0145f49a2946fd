# One run of RefinedSFMuon with its defaults, against AdamW and Muon that are tuned and decayed for each of three ends.
# `python -m benchmarks.manuals` makes the data. A run takes a few minutes on one core, and sees no token twice.
title: RefinedSFMuon against schedules that know the end
output_dir: runs/studies/muon-small
seeds: [0, 1, 2]
statistics_every: 70
baseline: AdamW 5.2M
targets: [AdamW 1.7M, AdamW 3.4M, Muon 1.7M, Muon 3.4M, Muon 5.2M]

optimizers:
  - {name: RefinedSFMuon, lr: 1.4e-2, warmup_steps: 10, weight_decay: 0.06, schedule: constant}
  - {name: AdamW, label: AdamW 1.7M, steps: 420, lr: 8.0e-3, warmup_steps: 150, betas: [0.7, 0.95]}
  - {name: AdamW, label: AdamW 3.4M, steps: 840, lr: 7.0e-3, warmup_steps: 250, betas: [0.75, 0.97], weight_decay: 0.3}
  - {name: AdamW, label: AdamW 5.2M, lr: 1.1e-2, warmup_steps: 400, betas: [0.75, 0.97]}
  - &muon {name: Muon, label: Muon 5.2M, lr: 2.0e-2, warmup_steps: 60, betas: [0.8, 0.99], kwargs: {momentum: 0.8}}
  - {<<: *muon, label: Muon 3.4M, steps: 840, lr: 2.2e-2, warmup_steps: 50, weight_decay: 0.13}
  - {<<: *muon, label: Muon 1.7M, steps: 420, lr: 2.8e-2, warmup_steps: 40, weight_decay: 0.2}

train:
  steps: 1260
  context: 128
  batch_tokens: 4096
  micro_batch_size: 32
  validate_every: 70
  save_every: 1260
  keep_last: 1
  optimizer: {weight_decay: 0.1, schedule: linear}
  model:
    compile: true
    config:
      hidden_size: 128
      intermediate_size: 384
      num_hidden_layers: 4
      num_attention_heads: 2
      tie_word_embeddings: true
      _attn_implementation: eager  # on a CPU, the quickest at this size
  data:
    path: data/manuals
    validation_tokens: 65536
    repeat: false
