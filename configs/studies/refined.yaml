# The claim of "Through the River" (arXiv 2507.09846), on its 124M model: C removes most of the damage of a poor β1.
# The paper's test perplexities, original -> best refined: 41.01 -> 29.32 at β1 0.5, 25.12 -> 23.60 at β1 0.95.
# Every run has the paper's rate. To search instead, put learning_rates in the place of train.optimizer.lr.
title: β1 and C in Schedule-Free AdamW at 124M parameters
output_dir: runs/studies/refined
seeds: [0]
statistics_every: 50

optimizers:
  - {name: AdamW, label: "AdamW, cosine", betas: [0.9, 0.95], schedule: cosine}
  - name: RefinedSFAdamW
    label: Schedule-Free
    betas: [0.95, 0.99]
    grid:
      beta1: [0.5, 0.9, 0.95, 0.98]
      decoupling_c: [null, 5, 20, 100, 500, 1000]  # null is the original method

train:
  steps: 5000
  context: 512
  batch_tokens: 524288
  micro_batch_size: 64
  max_grad_norm: null
  validate_every: 100
  save_every: 500
  keep_last: 1
  optimizer: {lr: 2.0e-3, weight_decay: 0.1, warmup_steps: 250}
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
    path: DKYoon/SlimPajama-6B
    validation_split: validation
    tokenizer: openai-community/gpt2
    validation_tokens: 2097152
