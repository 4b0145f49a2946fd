"""ZeRO's step in two passes over the gradients.

DeepSpeed checks them for overflow, takes their norm in fp64, copies them to fp32, scales them, steps, and
copies the masters back: six passes. Here one pass takes the norm, which also shows an overflow. Then the
optimizer's own kernel scales the gradients as it reads them, and writes the half-precision weights.
The bookkeeping around that is DeepSpeed's, in DeepSpeed's order, which is why it is tied to versions.
"""

import math
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist

from sharded_sf.kernels import Element, Launcher

VERSIONS = ("0.20.2", "0.20.4")


def install(zero: Any, step: Callable[..., None] | None) -> None:
    """Replace the step of DeepSpeed's optimizer wrapper. With None, go back to DeepSpeed's own."""
    import deepspeed

    vars(zero).pop("step", None)
    offloads = any(getattr(zero, name, False) for name in ("cpu_offload", "offload_optimizer", "offload_param"))
    if (
        step is not None
        and deepspeed.__version__ in VERSIONS
        and not offloads
        and zero.master_weights_and_grads_dtype == torch.float32
        and zero.torch_autocast_gradscaler is None
        and getattr(zero, "compute_grad_norm", True)
        # Told not to check, stages 1 and 2 step on with a gradient that is not finite.
        and (zero.dtype != torch.bfloat16 or getattr(zero, "check_grad_overflow", True))
    ):
        zero.step = MethodType(partial(step, launcher=Launcher()), zero)


def stage_1_and_2_step(zero: Any, closure: None = None, *, launcher: Launcher) -> None:
    from deepspeed.runtime.zero.stage_1_and_2 import INITIAL_MICRO_STEP_ID, all_gather_dp_groups

    zero.micro_step_id = INITIAL_MICRO_STEP_ID
    groups = range(len(zero.bit16_groups))
    grads = [_joined(zero.averaged_gradients[index]) for index in groups]
    norm, host_norm = _norm(launcher, grads, zero.dp_process_group)
    zero.overflow = not math.isfinite(host_norm)
    zero._global_grad_norm = math.inf if zero.overflow else norm / zero.loss_scale
    zero._update_scale(zero.overflow)
    if not zero.overflow:
        rank = dist.get_rank(zero.dp_process_group)
        copies = [partitions[rank] for partitions in zero.parallel_partitioned_bit16_groups]
        _update(zero, zero.single_partition_of_fp32_groups, grads, copies, host_norm)
        zero._lazy_init_hp_params_optimizer_state()
    del grads
    zero.zero_grad(set_to_none=True)
    zero._release_preflattened_grad_buffers()
    for index in groups:
        zero.averaged_gradients[index] = zero.all_grad_tensors[index] = None
    if not zero.overflow:
        all_gather_dp_groups(
            groups_flat=zero.bit16_groups_flat,
            partitioned_param_groups=zero.parallel_partitioned_bit16_groups,
            dp_process_group=zero.real_dp_process_group,
            start_alignment_factor=zero.nccl_start_alignment_factor,
            allgather_bucket_size=zero.allgather_bucket_size,
        )
        for index in groups:
            zero._update_model_bit16_weights(index)


def stage_3_step(zero: Any, closure: None = None, *, launcher: Launcher) -> None:
    zero._pre_step()
    zero._partition_all_parameters()
    sub_groups = range(len(zero.fp16_groups))
    grads = [_joined(zero.averaged_gradients[index]) for index in sub_groups]
    norm, host_norm = _norm(launcher, grads, zero.dp_process_group)
    zero.overflow = not math.isfinite(host_norm)
    if zero._loss_scale_update_and_overflow_cleanup():
        return
    zero._global_grad_norm = norm / zero.loss_scale
    zero._set_fp32_optimizer_param_groups()
    try:
        _update(zero, zero.fp32_partitioned_groups_flat, grads, zero.fp16_partitioned_groups_flat, host_norm)
    finally:
        zero._clear_fp32_optimizer_param_groups()
    zero.zero_grad(set_to_none=True)
    zero.averaged_gradients.update(dict.fromkeys(sub_groups))
    zero._post_step(set())


def _square(e: Element) -> None:
    grad = e.load("grad")
    e.add_to_sum(grad * grad)


def _norm(launcher: Launcher, grads: list[torch.Tensor], ranks: Any) -> tuple[torch.Tensor, float]:
    squares = launcher.run(_square, {"grad": grads}, [{}])
    assert squares is not None
    total = squares.sum()
    dist.all_reduce(total, group=ranks)
    norm = total.sqrt().float()
    return norm, norm.item()  # the one wait for the device, which DeepSpeed needs in order to skip a step


def _update(
    zero: Any, masters: list[torch.Tensor], grads: list[torch.Tensor], copies: list[torch.Tensor], norm: float
) -> None:
    scale = zero.loss_scale
    if zero.clip_grad > 0:
        scale *= max(1.0, (norm / zero.loss_scale + 1e-6) / zero.clip_grad)
    for master, grad in zip(masters, grads, strict=True):
        master.grad_dtype = None  # let it have a half-precision gradient
        master.grad = grad
    try:
        with zero.optimizer.fusing(1 / scale, dict(zip(masters, copies, strict=True))):
            zero.optimizer.step()
    finally:
        for master in masters:
            master.grad = None


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Return the parts as one flat tensor. They usually lie end to end already, and then nothing is copied."""
    if (flat := getattr(parts, "flat_partition", None)) is not None:
        return flat.view(-1)
    first, end = parts[0], parts[0].data_ptr()
    for part in parts:
        if part.numel() and (part.data_ptr() != end or part._base is not first._base or first._base is None):
            return torch.cat([part.reshape(-1) for part in parts]) if len(parts) > 1 else first.reshape(-1)
        end += part.nbytes
    return first.as_strided(((end - first.data_ptr()) // first.itemsize,), (1,))
