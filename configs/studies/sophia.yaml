# The set-up of "Understanding Optimizer Performance in Language Model Pretraining: A Case Study of Sophia
# Variants" (Aardvark, 2025): 134M parameters, FineWeb, 640 steps of 512 sequences of 8,192 tokens, lr 1e-3 with
# linear warm-up, weight decay 0.1. The model's shape, the tokenizer, the length of the warm-up and the clipping
# are our choices, so compare the order of the results with the paper's, and not the losses themselves.
title: Sophia and its variants at 134M parameters
description: "The paper's validation losses: StableAdamW 4.92, AdamW 4.93, Sophia 5.09, SophiaG+ 5.17."
output_dir: runs/studies/sophia
seeds: [0]

optimizers:
  - {name: AdamW, betas: [0.9, 0.999]}
  - {name: StableAdamW}
  - {name: Sophia}
  - {name: SophiaGPlus, label: SophiaG+}
  - {name: RefinedSFAdamW, label: Refined Schedule-Free}  # not in the paper
  # The paper also lists LAMVS (4.82), Stable Momentum (5.04), Scaled VR Momentum (5.26), Adaptive Momentum (5.34)
  # and Subspace-Adaptive (6.36), but does not define them. An implementation plugs in by its import path:
  # - {name: my_package.LAMVS, label: LAMVS}

train:
  steps: 640
  context: 8192
  batch_tokens: 4194304
  micro_batch_size: 4
  max_grad_norm: 1.0
  validate_every: 40
  save_every: 40
  keep_last: 1
  optimizer: {lr: 1.0e-3, weight_decay: 0.1, warmup_steps: 64}
  model:
    name: llama
    compile: true
    config:
      vocab_size: 50304
      hidden_size: 768
      intermediate_size: 2432
      num_hidden_layers: 12
      num_attention_heads: 12
      max_position_embeddings: 8192
      tie_word_embeddings: true
  data:
    path: HuggingFaceFW/fineweb
    subset: sample-10BT
    tokenizer: openai-community/gpt2
    validation_tokens: 4194304
