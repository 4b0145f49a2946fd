"""When another optimizer takes the weights over, put x in them and remove the old optimizer's hooks."""

import sys
import weakref
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharded_sf.engines.wrappers import checked_optimizers_in, optimizers_in, parameters_of
from sharded_sf.optim.hooks import ModelHooks

_all_hooks: weakref.WeakSet[ModelHooks] = weakref.WeakSet()  # of each Schedule-Free optimizer, living or just gone
_harmless: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers whose steps are known to disturb none of them


def enrol(hooks: ModelHooks) -> None:
    _all_hooks.add(hooks)
    _watch_all_steps()


def check_steps_again() -> None:
    """Examine the next step of every other optimizer again.

    An optimizer has begun to average, so steps that were harmless to it may no longer be.
    """
    _harmless.clear()


def averaging_over(weights: Iterable[torch.Tensor], *, besides: Collection[Any]) -> list[ModelHooks]:
    """Return the hooks of the other Schedule-Free optimizers that hold an average of any of these weights."""
    wanted = set(weights)
    return [hooks for hooks in _all_hooks if hooks.search.optimizer() not in besides and hooks.averages_any(wanted)]


def take_over(weights: Iterable[torch.Tensor], *, by: Collection[Any]) -> None:
    """End the turn of the optimizers that have trained these weights, or the model that they were added to."""
    wanted = set(weights)
    for hooks in list(_all_hooks):
        if hooks.search.optimizer() not in by and (hooks.averages_any(wanted) or hooks.is_base_of(wanted)):
            hooks.hand_over()


@cache
def _watch_all_steps() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _harmless:
        return
    inner = optimizers_in(optimizer)
    take_over(parameters_of(optimizer), by=inner)
    if any(hooks.search.optimizer() in inner for hooks in _all_hooks):
        checked_optimizers_in(optimizer)
    elif "deepspeed" in sys.modules and not any(isinstance(p, torch.nn.Parameter) for p in parameters_of(optimizer)):
        # ZeRO steps copies of the weights. Only the next forward pass can show whose they are.
        for hooks in _all_hooks:
            if hooks.are_on:
                hooks.search.start()
    _harmless.add(optimizer)
