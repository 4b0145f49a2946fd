"""`attach`, and an `Engine` for each way of spreading a model over ranks."""

import sys
from typing import Any, TypeGuard

import torch
from torch.distributed.tensor import DTensor

from sharded_sf.engines.accelerate import adopt_accelerator
from sharded_sf.engines.fsdp1 import FSDP1
from sharded_sf.engines.fsdp2 import FSDP2
from sharded_sf.engines.names import bare_module
from sharded_sf.engines.replicated import Replicated
from sharded_sf.optim.base import KernelOptimizer, unwrap
from sharded_sf.optim.engine import Engine
from sharded_sf.optim.flattened import is_flattened


def attach(model: torch.nn.Module, optimizer: Any, *, fused_step: bool = True) -> Any:
    """Connect an optimizer to the engine that trains `model`, allocate its state, and return it bare.

    Call it once, on every rank, with what the engine returned. From then on, what DeepSpeed and Accelerate save
    as the model is x. Under DeepSpeed ZeRO, `fused_step=False` keeps DeepSpeed's own code around the optimizer's step.
    """
    engine = engine_of(model, optimizer)
    bare = engine.optimizer
    if not _is_ours(bare):
        raise TypeError(
            f"the optimizer that would step is {type(bare).__name__}, which is not one of sharded_sf's. If you "
            "gave one, the engine has replaced it: with DeepSpeed's CPU offload, set "
            '"zero_force_ds_cpu_optimizer": false, and leave out any other "optimizer" section.'
        )
    adopt_accelerator(bare)
    if bare.engine is None:
        engine.adopt()
        bare.bind(engine)
    engine.fuse_step(fused_step)
    return bare


def engine_of(model: torch.nn.Module, optimizer: Any) -> Engine:
    """The attached engine, or else a new description of it, for any optimizer. Call it on every rank."""
    module, bare = bare_module(model), unwrap(optimizer)
    if _is_ours(bare) and bare.engine is not None:
        if bare.engine.module is not module:
            raise ValueError("this optimizer is attached to another model")
        return bare.engine
    if "deepspeed" in sys.modules:
        from sharded_sf.engines import deepspeed

        if found := deepspeed.describe(model, optimizer):
            return found
    params = [*module.parameters(), *(param for group in bare.param_groups for param in group["params"])]
    if any(map(is_flattened, params)):
        return FSDP1(model, bare)
    if any(isinstance(param, DTensor) for param in params):
        return FSDP2(module, bare)
    return Replicated(module, bare)


def _is_ours(optimizer: torch.optim.Optimizer) -> TypeGuard[KernelOptimizer]:
    return isinstance(optimizer, KernelOptimizer)
