"""The direction of Refined Schedule-Free AdamW.

v ← β2·v + (1−β2)·g²                       v̂ = v / (1 − β2ᵗ)
u = g / (√v̂ + ε)                           with inner momentum, g's bias-corrected average m takes its place here
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sharded_sf.rules.direction import Direction
from sharded_sf.rules.slots import Slot
from sharded_sf.rules.values import Real, moving_average


class AdamCoefficients(NamedTuple):
    # γ·g / (√v̂ + ε) = step_size·g / (√v + eps): the bias corrections are in these two.
    step_size: Any
    eps: Any
    v_rate: Any  # 1 − β2
    m_rate: Any


def coefficients(group: Mapping[str, Any], step: int, rate: float) -> AdamCoefficients:
    beta2, momentum = float(group["betas"][1]), group["inner_momentum"]
    v_bias = (1 - beta2**step) ** 0.5
    return AdamCoefficients(rate * v_bias / (1 - momentum**step), group["eps"] * v_bias, 1 - beta2, 1 - momentum)


def update(g: Real, slots: Mapping[str, Real], k: AdamCoefficients) -> tuple[Real, dict[str, Real]]:
    new = {"v": moving_average(slots["v"], g * g, k.v_rate)}
    if "m" in slots:
        g = new["m"] = moving_average(slots["m"], g, k.m_rate)
    return g * k.step_size / (new["v"].sqrt() + k.eps), new


# In 16 bits, v needs bf16's range.
SLOTS = (Slot("v", compact_dtype="bfloat16"), Slot("m", option="inner_momentum"))
ADAM = Direction("RefinedSFAdamW", SLOTS, AdamCoefficients, coefficients, update)
