"""Weights outlive their optimizer's turn. Whichever optimizer trains them next starts from x, and is left alone."""

import sys
import weakref
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharded_sf.engines.wrappers import checked_optimizers_in, optimizers_in, parameters_of

_living: weakref.WeakSet[Any] = weakref.WeakSet()  # the Schedule-Free optimizers
_harmless: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers whose steps are known to disturb none of them


def enrol(optimizer: Any) -> None:
    _living.add(optimizer)
    _watch_all_steps()


def check_steps_again() -> None:
    """An optimizer has begun to average, so steps that were harmless to it may no longer be."""
    _harmless.clear()


def averaging_over(weights: Iterable[torch.Tensor], *, besides: Collection[Any]) -> list[Any]:
    """The Schedule-Free optimizers that hold an average of any of these weights."""
    wanted = set(weights)
    candidates = [optimizer for optimizer in _living if optimizer not in besides and optimizer.is_averaging]
    return [optimizer for optimizer in candidates if not wanted.isdisjoint(optimizer.own_weights())]


@cache
def _watch_all_steps() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _harmless:
        return
    inner = optimizers_in(optimizer)
    if any(one in _living for one in inner):
        checked_optimizers_in(optimizer)
    for earlier in averaging_over(parameters_of(optimizer), besides=inner):
        if earlier.follows_model:
            earlier.hand_over()
    if "deepspeed" in sys.modules and not any(one in _living for one in inner):
        # ZeRO steps copies of the weights. Only the next forward pass can show whose they are.
        for earlier in _living:
            if earlier.follows_model and earlier.is_averaging:
                earlier.search.start()
    _harmless.add(optimizer)
