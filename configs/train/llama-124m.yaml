# The 124M run of "Through the River" (arXiv 2507.09846): 0.5M tokens a step, no clipping.
# The paper's best refined run reaches a test perplexity of 23.60, against 25.12 for the original method.
output_dir: runs/llama-124m
steps: 5000
context: 512
batch_tokens: 524288
micro_batch_size: 64
max_grad_norm: null
validate_every: 100
save_every: 500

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

optimizer:
  name: RefinedSFAdamW
  lr: 2.0e-3
  betas: [0.95, 0.99]
  weight_decay: 0.1
  warmup_steps: 250
  kwargs:
    decoupling_c: 100
    storage: lean
