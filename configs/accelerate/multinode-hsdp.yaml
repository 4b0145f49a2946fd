# HSDP, in bf16: the model is sharded over each node's 8 GPUs, and the nodes are replicas.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 8
num_processes: 64
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
parallelism_config:
  parallelism_config_dp_shard_size: 8
