# A 1B Llama on FineWeb. UNTUNED: it has never been trained, and its learning rate and C are first guesses.
output_dir: runs/llama-1b
steps: 40000
context: 2048
batch_tokens: 2097152
micro_batch_size: 8
max_grad_norm: 1.0
validate_every: 250
save_every: 500
keep_every: 10000

model:
  name: llama
  compile: true
  activation_checkpointing: false
  config:
    vocab_size: 50304
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 20
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 2048

data:
  # sharded-sf tokenize HuggingFaceFW/fineweb data/fineweb-100bt --subset sample-100BT --tokenizer openai-community/gpt2
  path: ./data/fineweb-100bt
  tokenizer: openai-community/gpt2
  validation_tokens: 2097152

optimizer:
  name: RefinedSFAdamW
  lr: 1.0e-3
  betas: [0.95, 0.99]
  weight_decay: 0.1
  warmup_steps: 2000
  kwargs:
    decoupling_c: 100
    storage: lean
