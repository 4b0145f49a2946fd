"""Wraps the few methods of DeepSpeed's engine that go past the model's hooks, and mends one that is wrong."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch

Method = Callable[..., Any]


def install(engine: Any, optimizer: Any, restart_from_model: Callable[[], None]) -> None:
    def step(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        optimizer.prepare_step()  # here, because an exception or a switch inside DeepSpeed's step would break it
        return method(*args, **kwargs)

    def gather_weights(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        optimizer.before_weights_are_read()  # this is how ZeRO-3 saves a model, and it calls no `state_dict()`
        return method(*args, **kwargs)

    def load_checkpoint(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        state = optimizer.state
        path, client_state = method(*args, **kwargs)
        if path is not None and optimizer.state is state:  # weights only: they are a new start, not an edit
            restart_from_model()
        return path, client_state

    _wrap(engine, "step", step)
    if hasattr(optimizer, "before_weights_are_read"):  # it keeps an average
        _wrap(engine, "_zero3_consolidated_16bit_state_dict", gather_weights)
        _wrap(engine, "load_checkpoint", load_checkpoint)
    engine.offload_states = _refuse_offload_states
    if engine.optimizer is not optimizer:
        engine.optimizer.offload_states = _refuse_offload_states


def scale_the_loss(engine: Any) -> None:
    """Make the engine's `backward` apply the loss scale.

    Stage 0 divides fp16 gradients by the loss scale, but its `backward` forgets to multiply the loss by it.
    """

    def backward(method: Method, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        seed = engine.optimizer.loss_scale_config.cur_scale
        seed /= engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        # Setting the loss's gradient, where multiplying it would not, stays right once DeepSpeed is mended.
        with loss.register_hook(lambda grad: torch.ones_like(grad) * seed):
            return method(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    _wrap(engine, "backward", backward)


def _wrap(engine: Any, name: str, wrapper: Method) -> None:
    """Make `engine.name(...)` call `wrapper(method, ...)` from now on."""
    method = getattr(engine, name)
    setattr(engine, name, update_wrapper(partial(wrapper, method), method))


def _refuse_offload_states(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "sharded_sf does not support DeepSpeed's offload_states, which moves only Adam's state. "
        'Use "offload_optimizer": {"device": "cpu"} in the config.'
    )
