"""DeepSpeed. Only this package touches its private names, and `support` lists them."""

import inspect
from typing import Any

import torch

from sharded_sf.engines.deepspeed import stages, support
from sharded_sf.engines.deepspeed.base import DeepSpeed
from sharded_sf.engines.names import layers
from sharded_sf.optim.base import unwrap

_STAGES: dict[str, type[DeepSpeed]] = {
    "FP16_UnfusedOptimizer": stages.HalfStage0,
    "BF16_Optimizer": stages.BF16Stage1,
    "DeepSpeedZeroOptimizer": stages.Stage1And2,
    "DeepSpeedZeroOptimizer_Stage3": stages.Stage3,
}


def describe(model: torch.nn.Module, optimizer: Any) -> DeepSpeed | None:
    """The DeepSpeed engine that trains `model`, if there is one."""
    engine = _find_engine(model)
    if engine is None:
        if type(getattr(optimizer, "optimizer", None)).__name__ in _STAGES or type(optimizer).__name__ in _STAGES:
            raise ValueError("the optimizer is DeepSpeed's, but this is not the model that its engine trains")
        return None
    support.check_settings(engine)
    wrapper, bare = engine.optimizer, unwrap(engine.optimizer)
    if bare is not unwrap(optimizer):
        raise TypeError(
            f"DeepSpeed steps a {type(bare).__name__}, not the {type(unwrap(optimizer)).__name__} given here. With "
            'CPU offload, set "zero_force_ds_cpu_optimizer": false; and use what the engine returned.'
        )
    # By exact name: ZenFlow's and SuperOffload's optimizers are subclasses, and step in their own ways.
    stage = DeepSpeed if wrapper is bare else _STAGES.get(type(wrapper).__name__)
    if stage is None:
        raise TypeError(f"sharded_sf does not support DeepSpeed's {type(wrapper).__name__}")
    support.check_names(engine)
    return stage(engine, bare)


def _find_engine(model: torch.nn.Module) -> Any:
    from deepspeed import DeepSpeedEngine

    candidates: list[Any] = list(layers(model))
    # The only way from a bare model back to its engine is through the hook that the engine puts on it.
    for hook in reversed(candidates[-1]._forward_pre_hooks.values()):
        if inspect.isfunction(hook) and hook.__module__ == DeepSpeedEngine.__module__:
            candidates.append(inspect.getclosurevars(hook).nonlocals.get("self"))
    return next((found for found in candidates if isinstance(found, DeepSpeedEngine)), None)
