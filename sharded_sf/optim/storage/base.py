"""What a storage does for a Schedule-Free optimizer."""

# ruff: noqa: B027 (the empty methods are defaults)

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from sharded_sf.kernels import Element, Launcher, Value
from sharded_sf.kernels.element import Function
from sharded_sf.kernels.ranges import read_range
from sharded_sf.optim.entries import Tensors, WeightEntry, local, real_dtype
from sharded_sf.optim.weights import load_gradient
from sharded_sf.rules import averaging
from sharded_sf.rules.direction import Direction
from sharded_sf.rules.points import Point
from sharded_sf.rules.slots import Slot, saved_dtypes

Columns = dict[str, list[torch.Tensor]]


class Storage(ABC):
    """Keeps z and x, and puts y or x in the weights. It is the only code that knows how.

    `shown` says what the weights show now. It is None between a load and `rewrite_weights`, while they may be anything.
    Except for `start` and `export`, methods are given only entries that have taken a step.
    """

    name: ClassVar[str]
    stochastic: ClassVar[bool] = False  # whether its rounding depends on where an element is in its tensor
    # Keys that a saved entry has, though the live one has no tensor for them. torch.distributed.checkpoint
    # loads a flattened state dict only into the keys that it finds in the live state.
    placeholders: ClassVar[dict[str, None]] = {}

    def __init__(self) -> None:
        self._launcher = Launcher()

    @classmethod
    def saved_slots(cls, dtype: torch.dtype, direction_slots: Iterable[Slot]) -> dict[str, torch.dtype]:
        """Return what a save holds for a weight of this type."""
        real = str(real_dtype(dtype)).removeprefix("torch.")
        return {slot: getattr(torch, name) for slot, name in saved_dtypes(cls.name, direction_slots, real).items()}

    @classmethod
    def live_slots(cls, dtype: torch.dtype, direction_slots: Iterable[Slot]) -> dict[str, torch.dtype]:
        """Return what the state holds for a weight of this type."""
        return cls.saved_slots(dtype, direction_slots)

    @classmethod
    @cache
    def step_kernel(cls, direction: Direction) -> Function:
        return partial(cls._step, direction)

    @classmethod
    @abstractmethod
    def _step(cls, direction: Direction, e: Element) -> None: ...

    def start(self, entries: list[WeightEntry]) -> None:
        """Make z = x = the weight, in entries whose slots are still zeros."""

    @abstractmethod
    def switch(self, entries: list[WeightEntry], wanted: Point) -> None:
        """Put `wanted` in weights that show the other point. A weight that was edited moves z and x with it."""

    @abstractmethod
    def absorb_edits(self, entries: list[WeightEntry], shown: Point) -> bool:
        """Take edits into the state for good, as a resumed run will. Returns whether any weight changed."""

    @abstractmethod
    def export(self, entries: list[WeightEntry], shown: Point | None, *, on_host: bool) -> list[dict[str, Any]]:
        """Return the entries with their saved slots, edits included. Training goes on as if this had not happened.

        With `on_host`, a slot that has to be made is left in host memory.
        """

    def read(self, entry: WeightEntry, slot: str, start: int, stop: int, shown: Point | None) -> torch.Tensor:
        """Return a range of a saved slot, as a flat tensor."""
        return read_range(self.home_of(entry, slot), start, stop)

    def prepare_load(self, entries: list[WeightEntry]) -> None:
        """Drop what belongs to the old state, and make room for the saved slots of these entries."""
        self._launcher.forget()

    def home_of(self, entry: WeightEntry, slot: str) -> torch.Tensor:
        """Return the local tensor into which a saved slot is loaded."""
        return local(entry.state[slot])

    @abstractmethod
    def mismatched(self, entries: list[WeightEntry], point: Point) -> list[WeightEntry]:
        """Return those of the entries just loaded whose weight is more than a rounding from `point`."""

    @abstractmethod
    def rewrite_weights(self, entries: list[WeightEntry], point: Point) -> None:
        """Overwrite the weights of entries just loaded with `point`, as their state has it."""

    @staticmethod
    @abstractmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        """Work out z, x, y and d from saved slots."""

    @staticmethod
    @abstractmethod
    def encode(points: Tensors) -> Tensors:
        """Work out the saved slots from z, x, y and d."""

    @abstractmethod
    def _operands(self, entries: list[WeightEntry]) -> Iterable[tuple[list[WeightEntry], Columns]]:
        """The entries in lots that have the same operands, each with the columns that the storage's kernels take."""

    def _launch(self, function: Function, entries: list[WeightEntry], shown: Point, wanted: Point) -> list[WeightEntry]:
        """Run a kernel, and return the entries whose total is not zero.

        It gets each point as the share that z has in it, in the scalars "old_z_share" and "z_share".
        """
        flagged: list[WeightEntry] = []
        for lot, columns in self._operands(entries) if entries else ():
            betas = [state["beta1"] for _, state in lot]
            number_of = {beta1: number for number, beta1 in enumerate(set(betas))}
            scalars = [{"old_z_share": shown.z_share(beta1), "z_share": wanted.z_share(beta1)} for beta1 in number_of]
            numbers = self._launcher.find(function, columns, scalars, list(map(number_of.__getitem__, betas)))
            flagged += [lot[number] for number in numbers]
        return flagged


def columns_of(entries: list[WeightEntry], *slots: str) -> Columns:
    """Return the local weights, and the local tensors of some slots."""
    columns = {"weight": [param for param, _ in entries]}
    columns |= {slot: [state[slot] for _, state in entries] for slot in slots}
    if DTensor in set(map(type, columns["weight"])):
        return {name: list(map(local, column)) for name, column in columns.items()}
    return columns


def apply_rules(
    direction: Direction, e: Element, y: Value, d: Value
) -> tuple[Value, Value, dict[str, Value], averaging.AveragingCoefficients]:
    """Return the increments of z and x, the direction's new slots, and the averaging's coefficients.

    Nothing is stored.
    """
    k = e.scalars(averaging.AveragingCoefficients)
    slots = {slot.name: e.load(slot.name) for slot in direction.slots if slot.name in e}
    move, new_slots = direction.update(load_gradient(e), slots, e.scalars(direction.coefficient_type))
    return *averaging.increments(move, y, d, k), new_slots, k


def count_mismatches(e: Element, point: Value, scale: Value) -> None:
    """Count weights that are not `point` within a rounding, of their own type or of a model saved in 16 bits."""
    weight, limits = e.load("weight"), torch.finfo(getattr(torch, e.dtypes["weight"]))
    slack = (point.abs() + limits.tiny) * limits.eps + scale * (4 * torch.finfo(torch.float32).eps)
    not_rounded = (weight != point.to("float16").to(e.real)) & (weight != e.rounded_to_bf16(point))
    e.add_to_sum(((weight - point).abs() > slack) & not_rounded)
