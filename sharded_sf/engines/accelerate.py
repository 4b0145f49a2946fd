"""Accelerate sits on top of an engine. This makes its own saves hold x, and checks that its ranks are joined."""

import os
from typing import Any

import torch

from sharded_sf.engines.wrapping import Method, save_model, save_run, wrap_method
from sharded_sf.optim.schedule_free import RefinedSFAdamW, averaged


def check_ranks_joined(optimizer: Any) -> None:
    """On a CPU, Accelerate can start several processes of which each believes that it is alone."""
    state, started = vars(optimizer).get("accelerator_state"), int(os.environ.get("WORLD_SIZE", 1))
    if state is not None and state.num_processes < started:
        raise RuntimeError(
            f"{started} processes were started (WORLD_SIZE), but Accelerate runs each of them alone, so they "
            "would train separate models. On CPUs it never selects FSDP; for DDP set ACCELERATE_USE_CPU=true "
            "(Trainer: use_cpu=True), and for DeepSpeed pass InitProcessGroupKwargs(backend='gloo')."
        )


def install(accelerator: Any, optimizer: RefinedSFAdamW) -> None:
    for name, wrapper in _WRAPPERS.items():
        wrap_method(accelerator, name, wrapper, optimizer)


def _load_state(optimizer: RefinedSFAdamW, method: Method, *args: Any, **kwargs: Any) -> Any:
    restore = optimizer.train if optimizer.training else optimizer.eval
    result = method(*args, **kwargs)
    restore()
    return result


def _get_state_dict(optimizer: RefinedSFAdamW, method: Method, *args: Any, **kwargs: Any) -> Any:
    if not optimizer.training:
        return method(*args, **kwargs)
    with averaged(optimizer):
        state_dict = method(*args, **kwargs)
        _copy_live_weights(state_dict or {}, optimizer)
    return state_dict


def _copy_live_weights(state_dict: dict[str, Any], optimizer: RefinedSFAdamW) -> None:
    """An unsharded model's state dict holds the weights themselves, which are about to show y again. Ties stay."""
    assert optimizer.engine is not None
    live = {param.data_ptr() for param in optimizer.engine.module.parameters() if type(param.data) is torch.Tensor}
    copies: dict[tuple[int, torch.Size], torch.Tensor] = {}
    for name, value in state_dict.items():
        if type(value) is torch.Tensor and value.data_ptr() in live:
            if (key := (value.data_ptr(), value.shape)) not in copies:
                copies[key] = value.to("cpu", copy=True)
            state_dict[name] = copies[key]


_WRAPPERS = {
    "save_state": save_run,
    "save_model": save_model,
    "get_state_dict": _get_state_dict,
    "load_state": _load_state,
}
