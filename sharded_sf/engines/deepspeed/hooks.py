"""Wraps the engine's own methods, so that they know of the two modes, and mends one that is wrong."""

from typing import Any

import torch

from sharded_sf.engines.wrapping import Method, save_model, save_run, wrap_method
from sharded_sf.optim.schedule_free import RefinedSFAdamW


def install(engine: Any, optimizer: Any) -> None:
    engine.offload_states = _refuse_offload_states
    if engine.optimizer is not optimizer:
        engine.optimizer.offload_states = _refuse_offload_states
    if isinstance(optimizer, RefinedSFAdamW):
        for name, wrapper in _WRAPPERS.items():
            wrap_method(engine, name, wrapper, optimizer)


def scale_the_loss(engine: Any) -> None:
    """Stage 0 divides fp16 gradients by the loss scale, but its `backward` forgets to multiply the loss by it."""
    backward = engine.backward

    def scaled_backward(loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        seed = engine.optimizer.loss_scale_config.cur_scale
        seed /= engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        # Setting the loss's gradient, where multiplying it would not, stays right once DeepSpeed is mended.
        with loss.register_hook(lambda grad: torch.ones_like(grad) * seed):
            return backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    engine.backward = scaled_backward


def _step(optimizer: RefinedSFAdamW, method: Method, *args: Any, **kwargs: Any) -> Any:
    optimizer.check_can_step()  # here, because an exception inside DeepSpeed's step leaves it broken
    return method(*args, **kwargs)


def _load_checkpoint(optimizer: RefinedSFAdamW, method: Method, *args: Any, **kwargs: Any) -> Any:
    training, state = optimizer.training, optimizer.state
    optimizer.train()
    try:
        path, client_state = method(*args, **kwargs)
        if path is not None and optimizer.state is state:  # weights only: they are a new start, not an edit
            stage: Any = optimizer.engine
            stage.took_weights_alone()
            optimizer.reset()
    finally:
        (optimizer.train if training else optimizer.eval)()
    return path, client_state


def _refuse_offload_states(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "sharded_sf does not support DeepSpeed's offload_states, which moves only Adam's state. "
        'Use "offload_optimizer": {"device": "cpu"} in the config.'
    )


_WRAPPERS = {
    "step": _step,
    "load_checkpoint": _load_checkpoint,
    "save_checkpoint": save_run,
    "save_16bit_model": save_model,
    "_zero3_consolidated_16bit_state_dict": save_model,  # how Accelerate and Trainer gather ZeRO-3's weights
}
