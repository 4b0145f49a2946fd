# ZeRO-2 over several nodes, in bf16. The scripts in launch/ set the sizes and addresses.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 8
num_processes: 64
deepspeed_config:
  deepspeed_config_file: configs/deepspeed/zero2.json
  deepspeed_multinode_launcher: standard
