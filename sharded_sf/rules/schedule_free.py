"""Refined Schedule-Free AdamW (Song, Baek, Ahn and Yun, arXiv 2507.09846, Algorithm 2).

y = (1−β1)·z + β1·x                        the gradient g is taken at y
v ← β2·v + (1−β2)·g²                       v̂ = v / (1 − β2ᵗ)
z ← z − γₜ·g / (√v̂ + ε) − γₜ·λ·y            γₜ = lr · min(1, t / warmup_steps)
c = min(1, (1−β1)·C · wₜ / Σᵢ wᵢ)           wₜ = tʳ·γₜ^power, by default γₜ²
x ← (1−c)·x + c·z
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sharded_sf.rules.values import Real, moving_average


class Counters(NamedTuple):
    step: int = 0
    warmup_step: int = 0  # apart from t, because a run that takes over AdamW's state warms up again
    weight_sum: float = 0.0
    beta1: float = 0.0  # the β1 with which y was written; schedulers change the group's


class Coefficients(NamedTuple):
    # γ·g / (√v̂ + ε) = step_size·g / (√v + eps): the bias corrections are in these two.
    step_size: Any
    eps: Any
    decay: Any  # γ·λ
    v_rate: Any  # 1 − β2
    m_rate: Any
    c: Any
    z_share: Any  # 1 − β1, for the y that this step writes
    shown_z_share: Any  # and for the y that it finds


def advance(group: Mapping[str, Any], before: Counters) -> tuple[Counters, Coefficients]:
    """The counters after one more step, and that step's coefficients, in double precision."""
    beta1, beta2 = map(float, group["betas"])
    step, warmup_step = before.step + 1, before.warmup_step + 1
    lr = float(group["lr"]) * min(1.0, warmup_step / max(1, group["warmup_steps"]))
    weight = step ** group["r"] * lr ** group["weight_lr_power"]
    weight_sum = before.weight_sum + weight
    speed = 1.0 if group["decoupling_c"] is None else (1 - beta1) * group["decoupling_c"]
    v_bias = (1 - beta2**step) ** 0.5
    return Counters(step, warmup_step, weight_sum, beta1), Coefficients(
        step_size=lr * v_bias / (1 - group["inner_momentum"] ** step),
        eps=group["eps"] * v_bias,
        decay=lr * group["weight_decay"],
        v_rate=1 - beta2,
        m_rate=1 - group["inner_momentum"],
        c=min(1.0, speed * weight / weight_sum) if weight_sum > 0 else 0.0,
        z_share=1 - beta1,
        shown_z_share=1 - before.beta1,
    )


def update(g: Real, y: Real, d: Real, v: Real, m: Real | None, k: Coefficients) -> tuple[Real, Real, Real, Real | None]:
    """The increments of z and x, and the new v and m, given d = x − z.

    Increments let every storage apply the step without losing precision. `m` is the inner momentum, if any.
    """
    v = moving_average(v, g * g, k.v_rate)
    if m is not None:
        g = m = moving_average(m, g, k.m_rate)
    dz = y * -k.decay - g * k.step_size / (v.sqrt() + k.eps)
    dx = (dz - d) * k.c
    return dz, dx, v, m
