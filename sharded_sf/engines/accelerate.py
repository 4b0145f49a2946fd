"""Accelerate sits on top of an engine. This makes its own saves hold x, and checks that its ranks are joined."""

import gc
import os
import sys
from contextlib import ExitStack
from typing import Any

import torch

from sharded_sf.engines.names import bare_module
from sharded_sf.engines.wrapping import Method, wrap_method
from sharded_sf.optim.base import unwrap
from sharded_sf.optim.schedule_free import RefinedSFAdamW, averaged


def adopt_accelerator(optimizer: torch.optim.Optimizer) -> None:
    """Set up the `Accelerator` that has prepared this bare optimizer, if one has."""
    accelerator = _find_accelerator(optimizer)
    if accelerator is None:
        return
    if accelerator.num_processes < (started := int(os.environ.get("WORLD_SIZE", 1))):
        raise RuntimeError(
            f"{started} processes were started (WORLD_SIZE), but Accelerate runs each of them alone, so they "
            "would train separate models. On CPUs it never selects FSDP; for DDP set ACCELERATE_USE_CPU=true "
            "(Trainer: use_cpu=True), and for DeepSpeed pass InitProcessGroupKwargs(backend='gloo')."
        )
    if "save_state" not in vars(accelerator):  # or it is wrapped already
        wrap_method(accelerator, "save_state", _save_state, accelerator)
        wrap_method(accelerator, "load_state", _load_state, accelerator)
        wrap_method(accelerator, "get_state_dict", _get_state_dict, accelerator)  # which `save_model` calls


def _find_accelerator(optimizer: torch.optim.Optimizer) -> Any:
    """Nothing that `prepare` returns leads back to the accelerator, so look among the live objects."""
    if "accelerate" not in sys.modules:
        return None
    from accelerate import Accelerator
    from accelerate.state import is_initialized

    for candidate in gc.get_objects() if is_initialized() else ():
        if issubclass(type(candidate), Accelerator) and optimizer in map(
            unwrap, vars(candidate).get("_optimizers", ())
        ):
            return candidate
    return None


def _optimizers_of(accelerator: Any) -> list[RefinedSFAdamW]:
    prepared = dict.fromkeys(map(unwrap, accelerator._optimizers))
    return [optimizer for optimizer in prepared if isinstance(optimizer, RefinedSFAdamW) and optimizer.engine]


def _save_state(accelerator: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as modes:
        for optimizer in _optimizers_of(accelerator):
            optimizer.settle()
            modes.enter_context(averaged(optimizer))
        return method(*args, **kwargs)


def _load_state(accelerator: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    switches = [optimizer.train if optimizer.training else optimizer.eval for optimizer in _optimizers_of(accelerator)]
    result = method(*args, **kwargs)
    for switch_back in switches:
        switch_back()
    return result


def _get_state_dict(accelerator: Any, method: Method, /, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    parts = set(bare_module(model).modules())
    at_y = [
        optimizer
        for optimizer in _optimizers_of(accelerator)
        if optimizer.training and optimizer.engine and not parts.isdisjoint(optimizer.engine.module.modules())
    ]
    with ExitStack() as modes:
        for optimizer in at_y:
            modes.enter_context(averaged(optimizer))
        state_dict = method(model, *args, **kwargs)
        if at_y and state_dict:
            _copy_live_weights(state_dict, model)
        return state_dict


def _copy_live_weights(state_dict: dict[str, Any], model: torch.nn.Module) -> None:
    """An unsharded model's state dict holds the weights themselves, which are about to show y again. Ties stay."""
    live = {param.data_ptr() for param in model.parameters() if type(param.data) is torch.Tensor}
    copies: dict[tuple[int, torch.Size], torch.Tensor] = {}
    for name, value in state_dict.items():
        if type(value) is torch.Tensor and value.data_ptr() in live:
            if (key := (value.data_ptr(), value.shape)) not in copies:
                copies[key] = value.to("cpu", copy=True)
            state_dict[name] = copies[key]
