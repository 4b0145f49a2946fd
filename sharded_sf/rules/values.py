"""What a rule may do with its arguments."""

from typing import Any, Protocol, Self, TypeVar


class Arithmetic(Protocol):
    """A torch tensor or a kernel's value. A rule that uses only these operations runs on both."""

    def __add__(self, other: Any, /) -> Self: ...
    def __sub__(self, other: Any, /) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...
    def __truediv__(self, other: Any, /) -> Self: ...
    def sqrt(self) -> Self: ...
    def clamp(self, min: Any = None, max: Any = None) -> Self: ...


Real = TypeVar("Real", bound=Arithmetic)


def moving_average(average: Real, sample: Real, rate: Any) -> Real:
    """Return β·average + (1−β)·sample, with `rate` = 1 − β."""
    return average * (1 - rate) + sample * rate
