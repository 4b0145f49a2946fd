# DDP on two CPU ranks, in fp32. MULTI_CPU would start one process, unless it is given an MPI host file.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: "-1,-1" # hides any GPUs; Accelerate wants at least two ids
mixed_precision: "no"
