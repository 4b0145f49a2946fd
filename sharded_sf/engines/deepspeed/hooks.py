"""Wraps the engine's own methods, so that they know of the two modes."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from sharded_sf.optim.schedule_free import RefinedSFAdamW, averaged


def install(engine: Any, optimizer: Any) -> None:
    engine.offload_states = _refuse_offload_states
    if engine.optimizer is not optimizer:
        engine.optimizer.offload_states = _refuse_offload_states
    if isinstance(optimizer, RefinedSFAdamW):
        for name, wrapper in WRAPPERS.items():
            method = getattr(engine, name)
            setattr(engine, name, update_wrapper(partial(wrapper, optimizer, method), method))


def _step(optimizer: RefinedSFAdamW, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    optimizer.check_can_step()  # here, because an exception inside DeepSpeed's step leaves it broken
    return method(*args, **kwargs)


def _save_model(optimizer: RefinedSFAdamW, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with averaged(optimizer):
        return method(*args, **kwargs)


def _save_checkpoint(optimizer: RefinedSFAdamW, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    optimizer.settle()
    return _save_model(optimizer, method, *args, **kwargs)


def _load_checkpoint(optimizer: RefinedSFAdamW, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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


WRAPPERS = {
    "step": _step,
    "load_checkpoint": _load_checkpoint,
    "save_checkpoint": _save_checkpoint,
    "save_16bit_model": _save_model,
    "_zero3_consolidated_16bit_state_dict": _save_model,  # how Accelerate and Trainer gather ZeRO-3's weights
}
