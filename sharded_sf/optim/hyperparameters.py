"""The values that each hyperparameter may take."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Limit = tuple[Callable[[Any], bool], str]

_NOT_NEGATIVE: Limit = (lambda value: 0 <= value < math.inf, "a finite number, 0 or more")
_POSITIVE: Limit = (lambda value: 0 < value < math.inf, "a finite number above 0")
_EXPONENT: Limit = (lambda value: 0 <= value <= 10, "a number from 0 to 10")
_DECAY: Limit = (lambda value: 0 <= value < 1, "a number from 0 up to, but not including, 1")

_LIMITS: dict[str, Limit] = {
    "lr": _NOT_NEGATIVE,
    "betas": (lambda betas: len(betas) == 2 and all(map(_DECAY[0], betas)), f"two numbers, each {_DECAY[1]}"),
    "eps": (lambda eps: 1e-30 <= eps < math.inf, "a finite number, 1e-30 or more"),
    "weight_decay": _NOT_NEGATIVE,
    "warmup_steps": (lambda steps: steps >= 0 and steps % 1 == 0, "a whole number of steps, 0 or more"),
    "decoupling_c": (
        lambda c: c is None or _POSITIVE[0](c),
        f"{_POSITIVE[1]}, or None for the original Schedule-Free AdamW",
    ),
    "storage": (lambda name: name in ("full", "lean", "compact"), "'full', 'lean' or 'compact'"),
    "weight_decay_at": (lambda point: point in ("y", "z"), "'y' or 'z'"),
    "momentum": _DECAY,
    "matrix": (lambda role: role is None or isinstance(role, bool), "True, False or None"),
    "r": _EXPONENT,
    "weight_lr_power": _EXPONENT,
    "inner_momentum": _DECAY,
    "rho": _POSITIVE,
    "slow_beta": _DECAY,
    "tokens_per_step": (lambda tokens: tokens is None or _POSITIVE[0](tokens), _POSITIVE[1]),
}


class Default(float):
    """An option's default in a signature, which can be told from the same number given on purpose."""


def check_hyperparameters(group: Mapping[str, Any]) -> None:
    for name, (allows, wanted) in _LIMITS.items():
        try:
            allowed = name not in group or allows(group[name])
        except TypeError:
            allowed = False
        if not allowed:
            raise ValueError(f"{name} must be {wanted}; got {group[name]!r}")
