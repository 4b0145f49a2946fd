"""Finds the optimizers inside the objects that training stacks put around them."""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer


def optimizers_in(wrapper: Any) -> list[Optimizer]:
    """Return the optimizers that do the work, in an optimizer, in any wrapper or container of them, or in a list."""
    if isinstance(wrapper, list | tuple):
        return list(dict.fromkeys(found for item in wrapper for found in optimizers_in(item)))
    if inner := list(_held_by(wrapper)):
        return optimizers_in(inner)
    return [wrapper] if isinstance(wrapper, Optimizer) else []


def checked_optimizers_in(wrapper: Any) -> list[Optimizer]:
    """Return `optimizers_in`, but refuse a wrapper that trains weights which those optimizers do not have."""
    found = optimizers_in(wrapper)
    if not found:
        raise TypeError(f"an optimizer was expected, not a {type(wrapper).__name__}")
    held = {param for optimizer in found for param in parameters_of(optimizer)}
    for outer in wrapper if isinstance(wrapper, list | tuple) else [wrapper]:
        if isinstance(outer, Optimizer) and not held.issuperset(parameters_of(outer)):
            raise TypeError(
                f"sharded_sf does not support {type(outer).__name__}, which keeps some of the weights from the "
                "optimizer inside it. To spread the state over the ranks, use FSDP or DeepSpeed ZeRO."
            )
    return found


def unwrap(wrapper: Any) -> Any:
    """Return the one optimizer inside Accelerate's, DeepSpeed's or another stack's wrapper."""
    found = checked_optimizers_in(wrapper)
    if len(found) > 1:
        raise TypeError(f"one optimizer was expected, but this {type(wrapper).__name__} holds {len(found)}")
    return found[0]


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _held_by(wrapper: Any) -> Iterator[Any]:
    for name, value in getattr(wrapper, "__dict__", {}).items():
        for item in value if isinstance(value, list | tuple) else [value]:
            # DeepSpeed's wrappers are no torch optimizers, so they are known by the attribute's name.
            if item is not wrapper and (isinstance(item, Optimizer) or (name == "optimizer" and item is not None)):
                yield item
