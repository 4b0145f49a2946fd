"""Muon's direction (Jordan et al., 2024), for a hidden m×n matrix.

M ← μ·M + (1−μ)·g
u = 0.2·√max(m, n) · polar((1−μ)·g + μ·M)          polar(U·S·Vᵀ) ≈ U·Vᵀ

The factor gives u an RMS near 0.2, like Adam's, so that one rate serves both. `polar` needs the whole matrix, so a
kernel does the first line, `optim/matrices` the second, and another kernel takes u as if it were a gradient.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sharded_sf.rules.adam import ADAM
from sharded_sf.rules.direction import Direction
from sharded_sf.rules.values import Real, moving_average


def look_ahead(g: Real, momentum: Real, rate: Any) -> tuple[Real, Real]:
    """Return the new M, and the matrix to orthogonalise, with `rate` = 1 − μ."""
    momentum = moving_average(momentum, g, rate)
    return momentum, moving_average(momentum, g, rate)


def scale(rows: int, columns: int) -> float:
    return 0.2 * math.sqrt(max(rows, columns))


class MuonCoefficients(NamedTuple):
    rate: Any


def _follow(u: Real, slots: Mapping[str, Real], k: MuonCoefficients) -> tuple[Real, dict[str, Real]]:
    return u * k.rate, {}


# Embeddings, the output layer and vectors take Adam's direction. A matrix keeps M where they keep v.
ADAM_PART = ADAM._replace(method="RefinedSFMuon")
MATRIX_PART = Direction(
    ADAM_PART.method, (), MuonCoefficients, lambda group, step, rate: MuonCoefficients(rate), _follow
)
