"""Wraps methods of other libraries' objects, so that what they save as the model is x."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from sharded_sf.optim.schedule_free import RefinedSFAdamW, averaged

Method = Callable[..., Any]


def wrap_method(owner: Any, name: str, wrapper: Method, first: Any) -> None:
    """From now on, `owner.name(...)` calls `wrapper(first, method, ...)`."""
    method = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(wrapper, first, method), method))


def save_model(optimizer: RefinedSFAdamW, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    with averaged(optimizer):
        return method(*args, **kwargs)


def save_run(optimizer: RefinedSFAdamW, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    optimizer.settle()
    return save_model(optimizer, method, *args, **kwargs)
