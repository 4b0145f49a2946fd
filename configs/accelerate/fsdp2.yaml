# FSDP2 on one node's GPUs, in bf16.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: false # faster; set it to true if a bf16 copy of the model does not fit a GPU
