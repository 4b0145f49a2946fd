"""`attach`, for the cases in which the first forward pass comes too late, and for options."""

import sys
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from sharded_sf.engines import describe_engine
from sharded_sf.engines.base import Engine
from sharded_sf.engines.names import bare_module
from sharded_sf.engines.wrappers import parameters_of, unwrap
from sharded_sf.optim.base import KernelOptimizer


def attach(model: torch.nn.Module, optimizer: Any, *, follow: bool = True, fused_step: bool = True) -> Any:
    """Connect an optimizer to its model and engine now, allocate its state, and return it without wrappers.

    An optimizer does this by itself at the first forward pass, so most programs need no call. Call it on every rank.

    Args:
        model: what the engine returned.
        optimizer: one of this package's, or a stack's wrapper around it.
        follow: with False, the weights no longer switch to x for an evaluation or a save. Only `averaged`, `eval()`
            and `train()` switch them, and **a save outside those holds y**. It suits loops that sample at each step.
        fused_step: with False, DeepSpeed ZeRO keeps its own code around the optimizer's step.
    """
    bare = unwrap(optimizer)
    if not isinstance(bare, KernelOptimizer):
        raise TypeError(
            f"the optimizer that would step is {type(bare).__name__}, which is not one of sharded_sf's. If you "
            "gave one, the engine has replaced it: with DeepSpeed's CPU offload, set "
            '"zero_force_ds_cpu_optimizer": false, and leave out any other "optimizer" section.'
        )
    bare.set_following(follow)
    bare.attachment.fused_step = fused_step
    if _engine_is_out_of_sight(model, bare):
        return bare
    engine = engine_of(model, bare)
    engine.fuse_step(fused_step)
    bare.allocate_all(engine)
    bare.search.finish_with(model)
    return bare


def engine_of(model: torch.nn.Module, optimizer: Any) -> Engine:
    """Return the engine that trains `model` with any one optimizer. Ours are attached too. Call it on every rank."""
    bare = unwrap(optimizer)
    known = bare.engine if isinstance(bare, KernelOptimizer) else None
    if known and known.owns_groups:
        if known.module is not bare_module(model):
            raise ValueError("this optimizer is attached to another model")
        return known
    engine = describe_engine(model, bare)
    if not engine.owns_groups:
        _check_weights_belong(engine)
    if isinstance(bare, KernelOptimizer):
        bare.add_model(model)
        if bare.engine and bare.engine.module is engine.module:
            return bare.engine
    return engine


def _engine_is_out_of_sight(model: torch.nn.Module, optimizer: KernelOptimizer) -> bool:
    """Tell whether DeepSpeed trains this bare model. Only the first forward pass will reveal its engine."""
    if optimizer.engine or "deepspeed" not in sys.modules or not optimizer.has_foreign_weights():
        return False
    return bare_module(model) is model and any(param in optimizer.search.given for param in model.parameters())


def _check_weights_belong(engine: Engine) -> None:
    engine.release()
    own, stepped = set(engine.module.parameters()), parameters_of(engine.optimizer)
    strangers = [param for param in stepped if param not in own]
    if len(strangers) == len(stepped) or (engine.sharded and not all(isinstance(p, DTensor) for p in strangers)):
        raise ValueError(
            f"{len(strangers)} of the optimizer's {len(stepped)} parameters are not the model's. Make the optimizer "
            "from this model, and after FSDP has sharded it. Under DeepSpeed, pass the engine as the model."
        )
