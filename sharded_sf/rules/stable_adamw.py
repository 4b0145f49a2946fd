"""StableAdamW (Wortsman et al., arXiv 2304.13013): AdamW with lr / max(1, RMS) for each tensor.

RMS = √mean(g² / max(v̂, ε²))
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sharded_sf.rules.values import Real, moving_average


class StableAdamWCoefficients(NamedTuple):
    lr: Any
    weight_decay: Any
    eps: Any
    m_rate: Any  # 1 − β1
    m_debias: Any  # 1 / (1 − β1ᵗ)
    v_rate: Any
    v_debias: Any


def coefficients(group: Mapping[str, Any], step: int) -> StableAdamWCoefficients:
    beta1, beta2 = map(float, group["betas"])
    return StableAdamWCoefficients(
        lr=float(group["lr"]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        m_rate=1 - beta1,
        m_debias=1 / (1 - beta1**step),
        v_rate=1 - beta2,
        v_debias=1 / (1 - beta2**step),
    )


def squared_gradient_over_v(g: Real, v: Real, k: StableAdamWCoefficients) -> Real:
    """Return the term whose mean over a tensor is RMS². ε² alone can underflow."""
    return g * g / (moving_average(v, g * g, k.v_rate) * k.v_debias).clamp(min=k.eps * k.eps + 1e-37)


def update(
    g: Real, p: Real, m: Real, v: Real, mean_surprise: Real, k: StableAdamWCoefficients
) -> tuple[Real, Real, Real]:
    """Return the new p, m and v."""
    lr = k.lr / mean_surprise.sqrt().clamp(min=1.0)
    m = moving_average(m, g, k.m_rate)
    v = moving_average(v, g * g, k.v_rate)
    return p - (m * k.m_debias / ((v * k.v_debias).sqrt() + k.eps) + p * k.weight_decay) * lr, m, v
