"""Names from torch and DeepSpeed that both the engines and the importers, which load neither, must know."""

# The attribute in which each wrapper class keeps the module that it wraps. It is also a part of the tensors' names.
WRAPPED_MODULE = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
}

DEEPSPEED_PROGRESS = ("global_steps", "global_samples", "skipped_steps")
DEEPSPEED_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
