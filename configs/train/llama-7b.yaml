# A 7B Llama on FineWeb. UNTUNED: it has never been trained, and its learning rate and C are first guesses.
output_dir: runs/llama-7b
steps: 80000
context: 4096
batch_tokens: 4194304
micro_batch_size: 4
max_grad_norm: 1.0
validate_every: 250
save_every: 500
keep_every: 10000

model:
  name: llama
  compile: true
  activation_checkpointing: true
  config:
    vocab_size: 50304
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
    max_position_embeddings: 4096

data:
  # sharded-sf tokenize HuggingFaceFW/fineweb data/fineweb-350bt --subset sample-350BT --tokenizer openai-community/gpt2
  path: ./data/fineweb-350bt
  tokenizer: openai-community/gpt2
  validation_tokens: 2097152

optimizer:
  name: RefinedSFAdamW
  lr: 5.0e-4
  betas: [0.95, 0.99]
  weight_decay: 0.1
  warmup_steps: 2000
  kwargs:
    decoupling_c: 100
    storage: lean
