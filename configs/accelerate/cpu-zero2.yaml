# ZeRO-2 on two CPU ranks, in fp32.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
gpu_ids: "-1,-1" # hides any GPUs; Accelerate wants at least two ids
deepspeed_config:
  deepspeed_config_file: configs/deepspeed/cpu-zero2.json
