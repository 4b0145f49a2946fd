# ZeRO-3 on one node's GPUs, in bf16.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  deepspeed_config_file: configs/deepspeed/zero3.json
