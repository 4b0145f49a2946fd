# Give this after muon-small.yaml, with --config. It doubles the batch, and keeps each run's and warm-up's tokens.
output_dir: runs/studies/muon-small-batch
seeds: [0]
statistics_every: 35

optimizers:
  - {name: RefinedSFMuon, lr: 1.4e-2, warmup_steps: 5, weight_decay: 0.06, schedule: constant}
  - {name: AdamW, label: AdamW 1.7M, steps: 210, lr: 8.0e-3, warmup_steps: 75, betas: [0.7, 0.95]}
  - {name: AdamW, label: AdamW 3.4M, steps: 420, lr: 7.0e-3, warmup_steps: 125, betas: [0.75, 0.97], weight_decay: 0.3}
  - {name: AdamW, label: AdamW 5.2M, lr: 1.1e-2, warmup_steps: 200, betas: [0.75, 0.97]}
  - &muon {name: Muon, label: Muon 5.2M, lr: 2.0e-2, warmup_steps: 30, betas: [0.8, 0.99], kwargs: {momentum: 0.8}}
  - {<<: *muon, label: Muon 3.4M, steps: 420, lr: 2.2e-2, warmup_steps: 25, weight_decay: 0.13}
  - {<<: *muon, label: Muon 1.7M, steps: 210, lr: 2.8e-2, warmup_steps: 20, weight_decay: 0.2}

train: {steps: 630, batch_tokens: 8192, validate_every: 35, save_every: 630}
