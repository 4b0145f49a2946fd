# FSDP2 over several nodes, in bf16. The scripts in launch/ set the sizes and addresses.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 8
num_processes: 64
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
