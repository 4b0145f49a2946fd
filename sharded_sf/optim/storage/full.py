"""Full storage: z and x as they are, in fp32. The weight only shows y or x, so a weight that differs was edited."""

from collections.abc import Iterable
from typing import Any

import torch

from sharded_sf.kernels import Element, Value, rounding
from sharded_sf.optim.entries import Tensors, WeightEntry, local, without
from sharded_sf.optim.storage.base import Columns, Storage, apply_rules, columns_of, count_mismatches
from sharded_sf.optim.weights import store_weight
from sharded_sf.rules.direction import Direction
from sharded_sf.rules.points import Point, y_from_full


def _shown(e: Element, z: Value, x: Value) -> Value:
    return y_from_full(z, x, e.scalar("old_z_share"))


def _wanted(e: Element, z: Value, x: Value) -> Value:
    return y_from_full(z, x, e.scalar("z_share"))


def _load_with_edits(e: Element) -> tuple[Value, Value]:
    """Load z and x, both moved by as much as the user moved the weight."""
    weight, z, x = e.load("weight"), e.load("z"), e.load("x")
    shown = _shown(e, z, x)
    edited = weight != e.rounded("weight", shown)
    return edited.choose(weight + (z - shown), z), edited.choose(weight + (x - shown), x)


def _store(e: Element, z: Value, x: Value) -> None:
    e.store("z", z)
    e.store("x", x)
    store_weight(e, _wanted(e, z, x))


def _moved(e: Element, x: Value, dx: Value, z: Value) -> Value:
    """Return x + dx, rounded stochastically.

    Late in a run dx is below half an fp32 step, so rounding to nearest would stop x.
    """
    if e.real != "float32":
        return x + dx
    # With z's bits as its key, the noise does not depend on how the weights are sharded.
    return rounding.stochastic_sum(x, dx, rounding.noise(z.view("int32"), e.scalar("seed", "int32")))


def _start(e: Element) -> None:
    weight = e.load("weight")
    e.store("z", weight)
    e.store("x", weight)


def _absorb_edits(e: Element) -> None:
    _store(e, *_load_with_edits(e))


def _count_edits(e: Element) -> None:
    e.add_to_sum(e.load("weight") != e.rounded("weight", _shown(e, e.load("z"), e.load("x"))))


def _swap(e: Element) -> None:
    """Exchange the two points, and count edits. Edited values survive: a second swap undoes the first."""
    weight, z, x = e.load("weight"), e.load("z"), e.load("x")
    shown, wanted = e.rounded("weight", _shown(e, z, x)), e.rounded("weight", _wanted(e, z, x))
    e.store("weight", (weight == shown).choose(wanted, (weight == wanted).choose(shown, weight)))
    e.add_to_sum(weight != shown)


def _rewrite_weight(e: Element) -> None:
    e.store("weight", _wanted(e, e.load("z"), e.load("x")))


def _count_mismatches(e: Element) -> None:
    z, x = e.load("z"), e.load("x")
    count_mismatches(e, _wanted(e, z, x), z.abs() + x.abs())


class Full(Storage):
    """Keeps z and x as they are, beside the weight."""

    name = "full"

    def __init__(self) -> None:
        super().__init__()
        # Showing the x of an edited weight rounds z and x, and training must not depend on whether anything looked.
        self._before_edits: dict[torch.Tensor, Tensors] = {}

    @classmethod
    def _step(cls, direction: Direction, e: Element) -> None:
        z, x = _load_with_edits(e)
        dz, dx, slots, _ = apply_rules(direction, e, _shown(e, z, x), x - z)
        for name, value in slots.items():
            e.store(name, value)
        _store(e, z + dz, _moved(e, x, dx, z))

    def start(self, entries: list[WeightEntry]) -> None:
        self._launch(_start, entries, Point.X, Point.X)

    def switch(self, entries: list[WeightEntry], wanted: Point) -> None:
        points = wanted.other, wanted
        edited = self._launch(_swap, entries, *points)
        if not edited and not self._before_edits:
            return
        self._launch(_swap, edited, *points)
        if wanted is Point.X:
            for entry in edited:
                tensors = {"weight": entry.param, "z": entry.state["z"], "x": entry.state["x"]}
                self._before_edits[entry.param] = {name: local(t).to("cpu", copy=True) for name, t in tensors.items()}
        else:
            for param, state in without(entries, edited):
                for name, before in self._before_edits.get(param, {}).items():
                    local(state.get(name, param)).copy_(before)
            self._before_edits.clear()
        self._launch(_absorb_edits, edited, *points)

    def absorb_edits(self, entries: list[WeightEntry], shown: Point) -> bool:
        self._before_edits.clear()
        edited = self._launch(_count_edits, entries, shown, shown)
        self._launch(_absorb_edits, edited, shown, shown)
        return bool(edited)

    def export(self, entries: list[WeightEntry], shown: Point | None, *, on_host: bool) -> list[dict[str, Any]]:
        self.start([entry for entry in entries if not entry.state["step"]])
        copies = {}
        if shown:
            for param, state in self._launch(_count_edits, entries, shown, shown):
                copies[param] = {**state, "z": state["z"].clone(), "x": state["x"].clone()}
                self._launch(_absorb_edits, [WeightEntry(param.clone(), copies[param])], shown, shown)
        return [copies.get(param, state) for param, state in entries]

    def prepare_load(self, entries: list[WeightEntry]) -> None:
        super().prepare_load(entries)
        self._before_edits.clear()

    def mismatched(self, entries: list[WeightEntry], point: Point) -> list[WeightEntry]:
        return self._launch(_count_mismatches, entries, point, point)

    def rewrite_weights(self, entries: list[WeightEntry], point: Point) -> None:
        self._launch(_rewrite_weight, entries, point, point)

    @staticmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        z, x = slots["z"], slots["x"]
        return {"z": z, "x": x, "y": y_from_full(z, x, 1 - beta1), "d": x - z}

    @staticmethod
    def encode(points: Tensors) -> Tensors:
        return {"z": points["z"], "x": points["x"]}

    def _operands(self, entries: list[WeightEntry]) -> Iterable[tuple[list[WeightEntry], Columns]]:
        return [(entries, columns_of(entries, "z", "x"))]
