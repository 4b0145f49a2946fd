"""What a storage does for the Schedule-Free optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from sharded_sf.kernels import Element, Launcher, Value
from sharded_sf.kernels.element import Function
from sharded_sf.optim.entries import Entry, Tensors, launch_each
from sharded_sf.rules import schedule_free


class Storage(ABC):
    """Methods that take `training` are told what the weights show: y if so, and x if not.

    Except for `start`, they are given only entries that have taken a step.
    """

    name: ClassVar[str]
    stochastic: ClassVar[bool] = False

    def __init__(self) -> None:
        self.launcher = Launcher()
        self.parked: dict[torch.Tensor, Any] = {}  # on the host, so that `train()` can restore every bit

    @staticmethod
    @abstractmethod
    def saved_slots(real: torch.dtype) -> dict[str, torch.dtype]:
        """What a save holds, given the type of the arithmetic."""

    @abstractmethod
    def slots(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """What the state holds for a weight of this type."""

    @staticmethod
    @abstractmethod
    def step(e: Element) -> None: ...

    @abstractmethod
    def start(self, entries: list[Entry]) -> None:
        """Make z = x = the weight."""

    @abstractmethod
    def switch(self, entries: list[Entry], training: bool) -> None:
        """Show the other point, and honour edits."""

    @abstractmethod
    def settle(self, entries: list[Entry], training: bool) -> bool:
        """Take edits into the state for good, as a resumed run will. Returns whether any weight changed."""

    @abstractmethod
    def export(self, entries: list[Entry], training: bool) -> list[dict[str, Any]]:
        """The entries with their saved slots, edits included. Training goes on as if this had not happened."""

    @abstractmethod
    def unlike(self, entries: list[Entry], training: bool) -> list[Entry]:
        """Of entries just loaded, those whose weight is more than a rounding from that point."""

    @abstractmethod
    def redraw(self, entries: list[Entry], training: bool) -> None:
        """Overwrite the weights of entries just loaded."""

    @staticmethod
    @abstractmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        """z, x, y, d and v from saved slots."""

    @staticmethod
    @abstractmethod
    def encode(points: Tensors) -> Tensors:
        """Saved slots from z, x, y, d and v."""

    def _launch(
        self,
        function: Function,
        entries: list[Entry],
        operands: Callable[[Entry], Tensors],
        scalars: Callable[[Entry], Mapping[str, float]] = lambda entry: {},
    ) -> list[Entry]:
        return launch_each(self.launcher, function, entries, operands, scalars)


def apply_rule(
    e: Element, gradient: Value, y: Value, d: Value
) -> tuple[Value, Value, Value, schedule_free.Coefficients]:
    """The increments of z and x, the new v, and the coefficients. Stores the inner momentum."""
    k = e.scalars(schedule_free.Coefficients)
    dz, dx, v, m = schedule_free.update(gradient, y, d, e.load("v"), e.load("m") if "m" in e else None, k)
    if m is not None:
        e.store("m", m)
    return dz, dx, v, k


def count_unlike(e: Element, point: Value, scale: Value) -> None:
    """Count weights that are not `point` within a rounding, of their own type or of a model saved in 16 bits."""
    weight, limits = e.load("weight"), torch.finfo(getattr(torch, e.dtypes["weight"]))
    slack = (point.abs() + limits.tiny) * limits.eps + scale * (4 * torch.finfo(torch.float32).eps)
    rounded = weight.ne(point.to("float16").to(e.real)) & weight.ne(e.rounded_to_bf16(point))
    e.total(((weight - point).abs() > slack) & rounded)
