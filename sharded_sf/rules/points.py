"""How the points x, y and z of Schedule-Free follow from one another.

These run unchanged on numpy arrays, torch tensors and kernel values. Every user rounds after each
operation, with no fused multiply-add, and so gets the same bits. `z_share` is 1 − β1, worked out in
double precision and then rounded to the type of the arithmetic.
"""

from enum import Enum
from typing import Any

# Compact storage keeps d·256 in fp16, which spans 5e-10 to 255 and so the steps of any network.
COMPACT_D_SCALE = 256.0


class Point(Enum):
    """A point that the weights can show: y for training, or x for evaluating and saving."""

    X = "x"
    Y = "y"

    @property
    def other(self) -> "Point":
        return Point.Y if self is Point.X else Point.X

    def z_share(self, beta1: float) -> float:
        return 1 - beta1 if self is Point.Y else 0.0


def y_from_full(z: Any, x: Any, z_share: Any) -> Any:
    """Return y = (1−β1)·z + β1·x, in a form that is exactly x where z = x or β1 = 1."""
    return x + z_share * (z - x)


def d_from_compact(stored: Any) -> Any:
    """Return d from what compact storage keeps, once that has been widened from fp16. This is exact."""
    return stored * (1 / COMPACT_D_SCALE)


def x_from_lean(y: Any, d: Any, z_share: Any) -> Any:
    """Return x from y and d = x − z."""
    return y + z_share * d
