"""The averaging of Refined Schedule-Free (Song, Baek, Ahn and Yun, arXiv 2507.09846, Algorithm 2).

A direction turns the gradient into u. Whatever the direction is:

y = (1−β1)·z + β1·x                        the gradient is taken at y
z ← z − γₜ·u − γₜ·λ·(y or z)                γₜ = lr · min(1, t / warmup_steps)
c = min(1, (1−β1)·C · wₜ / Σᵢ wᵢ)           wₜ = tʳ·γₜ^power, by default γₜ²
x ← (1−c)·x + c·z
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sharded_sf.rules.values import Real


class Counters(NamedTuple):
    step: int = 0
    warmup_step: int = 0  # apart from t, because a run that takes over AdamW's state warms up again
    weight_sum: float = 0.0
    beta1: float = 0.0  # the β1 with which y was written; schedulers change the group's


class AveragingCoefficients(NamedTuple):
    decay: Any  # γ·λ
    d_decay: Any  # γ·λ·β1 if the decay is taken at z = y − β1·d, and 0 if at y
    c: Any
    z_share: Any  # 1 − β1, for the y that this step writes
    old_z_share: Any  # and for the y that it finds


def advance(group: Mapping[str, Any], before: Counters) -> tuple[Counters, float, AveragingCoefficients]:
    """Return the counters after one more step, with that step's rate γ and its coefficients, in double precision."""
    beta1 = float(group["betas"][0])
    step, warmup_step = before.step + 1, before.warmup_step + 1
    rate = float(group["lr"]) * min(1.0, warmup_step / max(1, group["warmup_steps"]))
    weight = step ** group["r"] * rate ** group["weight_lr_power"]
    weight_sum = before.weight_sum + weight
    speed = 1.0 if group["decoupling_c"] is None else (1 - beta1) * group["decoupling_c"]
    decay = rate * group["weight_decay"]
    coefficients = AveragingCoefficients(
        decay=decay,
        d_decay=decay * before.beta1 if group.get("weight_decay_at") == "z" else 0.0,
        c=min(1.0, speed * weight / weight_sum) if weight_sum > 0 else 0.0,
        z_share=1 - beta1,
        old_z_share=1 - before.beta1,
    )
    return Counters(step, warmup_step, weight_sum, beta1), rate, coefficients


def increments(move: Real, y: Real, d: Real, k: AveragingCoefficients) -> tuple[Real, Real]:
    """Return what a step adds to z and to x, given move = γ·u and d = x − z.

    Increments let every storage apply the step without losing precision.
    """
    dz = d * k.d_decay - y * k.decay - move
    return dz, (dz - d) * k.c
