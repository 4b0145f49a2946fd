# muon-small.yaml at 124M parameters: one run of RefinedSFMuon against AdamW and Muon, decayed for each of three ends.
# Each tries three rates. If the report marks a best rate with †, add a rate beyond it and run again.
title: RefinedSFMuon against schedules that know the end, at 124M parameters
output_dir: runs/studies/muon
seeds: [0]
statistics_every: 50
baseline: AdamW 2.5B
targets: [AdamW 0.8B, AdamW 1.7B, Muon 0.8B, Muon 1.7B, Muon 2.5B]

optimizers:
  - name: RefinedSFMuon
    schedule: constant
    warmup_steps: 100
    weight_decay: 0.06
    learning_rates: [3.5e-3, 7.0e-3, 1.4e-2]
  - &adamw {name: AdamW, label: AdamW 2.5B, betas: [0.9, 0.95], warmup_steps: 500, learning_rates: [1.5e-3, 3.0e-3, 6.0e-3]}
  - {<<: *adamw, label: AdamW 1.7B, steps: 3200}
  - {<<: *adamw, label: AdamW 0.8B, steps: 1600}
  - &muon {name: Muon, label: Muon 2.5B, warmup_steps: 100, learning_rates: [4.0e-3, 8.0e-3, 1.6e-2]}
  - {<<: *muon, label: Muon 1.7B, steps: 3200}
  - {<<: *muon, label: Muon 0.8B, steps: 1600}

train:
  steps: 4800
  context: 512
  batch_tokens: 524288
  micro_batch_size: 64
  validate_every: 100
  save_every: 400
  keep_last: 1
  optimizer: {weight_decay: 0.1, schedule: linear}
  model:
    name: llama
    compile: true
    config:
      vocab_size: 50304
      hidden_size: 768
      intermediate_size: 2048
      num_hidden_layers: 12
      num_attention_heads: 12
      max_position_embeddings: 512
      tie_word_embeddings: true
  data:
    # sharded-sf tokenize DKYoon/SlimPajama-6B data/slimpajama-6b --validation_split validation \
    #     --tokenizer openai-community/gpt2
    path: ./data/slimpajama-6b
    tokenizer: openai-community/gpt2
    validation_tokens: 2097152
    repeat: false
