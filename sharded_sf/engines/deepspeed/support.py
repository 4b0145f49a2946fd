"""Which versions and settings of DeepSpeed are supported, and the names that we rely on."""

from collections.abc import Callable
from typing import Any

SUPPORTED = "deepspeed>=0.20.2,<0.21"


def _offloads_to_nvme(engine: Any) -> bool:
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    return any(offload is not None and offload.device == "nvme" for offload in offloads)


def _has_model_parallel_ranks(engine: Any) -> bool:
    return engine.autotp_size() > 1 or engine.mp_world_size > 1


REFUSED: dict[str, Callable[[Any], Any]] = {
    "the pipeline engine": lambda engine: engine.pipeline_parallelism,
    "MoE layers and their parameter groups": lambda engine: engine.has_moe_layers,
    "sequence parallelism": lambda engine: engine.sequence_parallel_size > 1,
    "tensor parallelism": _has_model_parallel_ranks,
    "quantized weights (zero_quantized_weights)": lambda engine: engine.zero_quantized_weights(),
    "quantized weights (zero_quantized_nontrainable_weights)": lambda engine: (
        engine.zero_quantized_nontrainable_weights()
    ),
    "NVMe offload": _offloads_to_nvme,
    "partial offload (offload_optimizer.ratio)": lambda engine: (
        engine.zero_offload_optimizer() is not None and engine.zero_offload_optimizer().ratio != 1
    ),
    "universal checkpoints (checkpoint.load_universal)": lambda engine: engine.load_universal_checkpoint(),
    "elastic checkpoints (elastic_checkpoint)": lambda engine: engine.zero_elastic_checkpoint(),
    "checkpoint writers that save in the background": lambda engine: engine.checkpoint_engine.is_decoupled(),
    "DeepCompile": lambda engine: engine.is_deepcompile_enabled(),
}

_ENGINE_NAMES = """
    _global_grad_norm _zero3_consolidated_16bit_state_dict dynamic_loss_scale fp16_enabled global_samples global_steps
    gradient_clipping lr_scheduler micro_steps skipped_steps
"""
_ZERO_NAMES = """
    _global_grad_norm averaged_gradients clip_grad dp_process_group dtype loss_scale loss_scaler
    master_weights_and_grads_dtype overflow torch_autocast_gradscaler zero_grad
"""
# What this package reads or calls on the engine, and on each of its optimizer wrappers.
NAMES = {
    "DeepSpeedEngine": _ENGINE_NAMES,
    "FP16_UnfusedOptimizer": "clip_grad fp16_groups fp32_groups loss_scale_config",
    "BF16_Optimizer": """
    bf16_groups bf16_partitioned_groups clip_grad fp32_groups_flat_partition real_dp_process_group update_lp_params
    """,
    "DeepSpeedZeroOptimizer": _ZERO_NAMES
    + """
    _lazy_init_hp_params_optimizer_state _release_preflattened_grad_buffers _update_model_bit16_weights _update_scale
    all_grad_tensors allgather_bucket_size bit16_groups bit16_groups_flat check_grad_overflow compute_grad_norm
    cpu_offload micro_step_id nccl_start_alignment_factor parallel_partitioned_bit16_groups real_dp_process_group
    round_robin_bit16_groups round_robin_bit16_offsets single_partition_of_fp32_groups update_lp_params
    """,
    "DeepSpeedZeroOptimizer_Stage3": _ZERO_NAMES
    + """
    _clear_fp32_optimizer_param_groups _loss_scale_update_and_overflow_cleanup _partition_all_parameters _post_step
    _pre_step _reassign_or_swap_out_partitioned_parameters _set_fp32_optimizer_param_groups fp16_groups
    fp16_partitioned_groups_flat fp32_partitioned_groups_flat offload_optimizer offload_param
    sub_group_to_group_id
    """,
}
PARAMETER_NAMES = """
    all_gather ds_numel ds_process_group ds_secondary_tensor ds_shape ds_status ds_tensor partition_numel
"""


def check_settings(engine: Any) -> None:
    try:
        used = [feature for feature, in_use in REFUSED.items() if in_use(engine)]
    except AttributeError as error:
        raise _missing(str(error)) from None
    if used:
        raise NotImplementedError(f"sharded_sf does not support DeepSpeed with {' or '.join(used)}; turn that off")


def check_names(engine: Any) -> None:
    owners = [
        (engine, NAMES["DeepSpeedEngine"]),
        (engine.optimizer, NAMES.get(type(engine.optimizer).__name__, "")),
    ]
    if engine.zero_optimization_stage() == 3:
        owners.append((next(engine.module.parameters()), PARAMETER_NAMES))
    for owner, names in owners:
        if missing := [name for name in names.split() if not hasattr(owner, name)]:
            raise _missing(f"{type(owner).__name__} has no {', '.join(missing)}")


def _missing(what: str) -> RuntimeError:
    import deepspeed

    return RuntimeError(f"in DeepSpeed {deepspeed.__version__}, {what}. sharded_sf supports {SUPPORTED}.")
