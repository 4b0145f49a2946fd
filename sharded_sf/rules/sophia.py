"""Sophia (Liu et al., arXiv 2305.14342).

p ← p·(1 − lr·λ)
m ← β1·m + (1−β1)·g
p ← p − lr·sign(m)·min(|m| / (ρ·B·h + 1e-15), 1)
h ← β2·h + (1−β2)·ĝ²                       now and then, with ĝ from labels that the model sampled
"""

from typing import Any, NamedTuple

from sharded_sf.rules.values import Real


class SophiaCoefficients(NamedTuple):
    lr: Any
    decay: Any  # lr·λ
    h_scale: Any  # ρ·B
    m_rate: Any  # 1 − β1
    slow_rate: Any = 0.0  # 1 − β of SophiaG+'s slow average


def blend(fast: Real, slow: Real) -> Real:
    """Mix SophiaG+'s two momenta into its m."""
    return fast * 0.7 + slow * 0.3


def ratio(m: Real, h: Real, k: SophiaCoefficients) -> Real:
    """Return the update before clipping, in units of lr."""
    return m / (h * k.h_scale + 1e-15)


def update(p: Real, m: Real, h: Real, k: SophiaCoefficients) -> Real:
    return p - (p * k.decay + ratio(m, h, k).clamp(-1.0, 1.0) * k.lr)
