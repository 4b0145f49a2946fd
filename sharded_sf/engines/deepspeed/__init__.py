"""DeepSpeed. Only this package touches its private names, and `support` lists them."""

from typing import Any

import torch

from sharded_sf.engines.deepspeed import stages, support
from sharded_sf.engines.deepspeed.base import DeepSpeed
from sharded_sf.engines.wrappers import optimizers_in

_STAGES: dict[str, type[DeepSpeed]] = {
    "FP16_UnfusedOptimizer": stages.HalfStage0,
    "BF16_Optimizer": stages.BF16Stage1,
    "DeepSpeedZeroOptimizer": stages.Stage1And2,
    "DeepSpeedZeroOptimizer_Stage3": stages.Stage3,
}


def describe(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> DeepSpeed | None:
    """Return the DeepSpeed engine that `model` is, or holds, if there is one. The optimizer is bare."""
    engine = find_engine(model)
    if engine is None:
        return None
    if optimizer not in optimizers_in(engine.optimizer):
        raise swapped_optimizer(engine, type(optimizer).__name__)
    support.check_settings(engine)
    wrapper = engine.optimizer
    # By exact name: ZenFlow's and SuperOffload's optimizers are subclasses, and step in their own ways.
    stage = DeepSpeed if wrapper is optimizer else _STAGES.get(type(wrapper).__name__)
    if stage is None:
        raise TypeError(f"sharded_sf does not support DeepSpeed's {type(wrapper).__name__}")
    support.check_names(engine)
    return stage(engine, optimizer)


def find_engine(model: torch.nn.Module) -> Any:
    from deepspeed import DeepSpeedEngine

    return next((module for module in model.modules() if isinstance(module, DeepSpeedEngine)), None)


def swapped_optimizer(engine: Any, given: str) -> TypeError:
    stepping = " and ".join(type(optimizer).__name__ for optimizer in optimizers_in(engine.optimizer))
    return TypeError(
        f"DeepSpeed would train with {stepping or 'no optimizer'}, not with the {given} that was made for these "
        'weights. With CPU offload, set "zero_force_ds_cpu_optimizer": false; leave out any other "optimizer" '
        f"section; and give Trainer optimizer_cls_and_kwargs=(sharded_sf.{given}, {{...}}), since under DeepSpeed "
        "it throws `optimizers=` away."
    )
