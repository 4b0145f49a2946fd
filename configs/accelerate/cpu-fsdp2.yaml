# FSDP2 on two CPU ranks, in fp32. For this trainer only: Accelerate itself does not shard on CPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
gpu_ids: "-1,-1" # hides any GPUs; Accelerate wants at least two ids
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
