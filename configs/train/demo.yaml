# A small Llama that learns Python's standard library, byte by byte, on two CPU cores. These are the defaults.
output_dir: runs/demo
steps: 200
context: 64
batch_tokens: 3072
micro_batch_size: 24
max_grad_norm: 1.0
validate_every: 50
save_every: 100

optimizer:
  name: RefinedSFAdamW
  lr: 3.0e-3
  weight_decay: 0.1
  warmup_steps: 20
