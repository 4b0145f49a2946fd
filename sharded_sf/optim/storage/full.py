"""Full storage: z, x and v in fp32. The weight only shows y or x, so a weight that differs has been edited."""

from typing import Any

import torch

from sharded_sf.kernels import Element, Value
from sharded_sf.optim.entries import Entry, Tensors, local, real_dtype, without
from sharded_sf.optim.storage.base import Storage, apply_rule, count_unlike
from sharded_sf.optim.weights import load_gradient, store_weight
from sharded_sf.rules.points import y_from_full


def _shown(e: Element, z: Value, x: Value) -> Value:
    return y_from_full(z, x, e.scalar("shown_z_share"))


def _load_with_edits(e: Element) -> tuple[Value, Value]:
    """z and x, both moved by as much as the user moved the weight."""
    weight, z, x = e.load("weight"), e.load("z"), e.load("x")
    shown = _shown(e, z, x)
    edited = weight.ne(e.rounded("weight", shown))
    return edited.choose(weight + (z - shown), z), edited.choose(weight + (x - shown), x)


def _store(e: Element, z: Value, x: Value) -> None:
    e.store("z", z)
    e.store("x", x)
    store_weight(e, y_from_full(z, x, e.scalar("z_share")))


def _start(e: Element) -> None:
    weight = e.load("weight")
    e.store("z", weight)
    e.store("x", weight)


def _fold(e: Element) -> None:
    _store(e, *_load_with_edits(e))


def _count_edits(e: Element) -> None:
    e.total(e.load("weight").ne(e.rounded("weight", _shown(e, e.load("z"), e.load("x")))))


def _swap(e: Element) -> None:
    """Exchange the two points, and count edits. Edited values survive: a second swap undoes the first."""
    weight, z, x = e.load("weight"), e.load("z"), e.load("x")
    shown = e.rounded("weight", _shown(e, z, x))
    other = e.rounded("weight", y_from_full(z, x, e.scalar("z_share")))
    e.store("weight", weight.eq(shown).choose(other, weight.eq(other).choose(shown, weight)))
    e.total(weight.ne(shown))


def _redraw(e: Element) -> None:
    e.store("weight", _shown(e, e.load("z"), e.load("x")))


def _count_unlike(e: Element) -> None:
    z, x = e.load("z"), e.load("x")
    count_unlike(e, _shown(e, z, x), z.abs() + x.abs())


def _points(entry: Entry) -> Tensors:
    return entry.tensors("z", "x")


def _shares(shown_y: bool, write_y: bool) -> Any:
    """Scalars that say which point the weight shows, and which to write. x has no share of z."""

    def scalars(entry: Entry) -> dict[str, float]:
        share = 1 - entry.state["beta1"]
        return {"shown_z_share": share * shown_y, "z_share": share * write_y}

    return scalars


class Full(Storage):
    name = "full"

    @staticmethod
    def saved_slots(real: torch.dtype) -> dict[str, torch.dtype]:
        return {"z": real, "x": real, "v": real}

    def slots(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        return self.saved_slots(real_dtype(dtype))

    @staticmethod
    def step(e: Element) -> None:
        z, x = _load_with_edits(e)
        dz, dx, v, _ = apply_rule(e, load_gradient(e), _shown(e, z, x), x - z)
        e.store("v", v)
        _store(e, z + dz, x + dx)

    def start(self, entries: list[Entry]) -> None:
        self._launch(_start, entries, _points)

    def switch(self, entries: list[Entry], training: bool) -> None:
        shares = _shares(training, not training)
        edited = self._launch(_swap, entries, _points, shares)
        self._launch(_swap, edited, _points, shares)
        if training:
            # Folding an edit in rounds, and the next gradient must not depend on whether we evaluated.
            for entry in edited:
                self.parked[entry.param] = {name: t.to("cpu", copy=True) for name, t in _points(entry).items()}
        else:
            for entry in without(entries, edited):
                for name, before in self.parked.get(entry.param, {}).items():
                    _points(entry)[name].copy_(before)
            self.parked.clear()
        self._launch(_fold, edited, _points, shares)

    def settle(self, entries: list[Entry], training: bool) -> bool:
        self.parked.clear()
        shares = _shares(training, training)
        edited = self._launch(_count_edits, entries, _points, shares)
        self._launch(_fold, edited, _points, shares)
        return bool(edited)

    def export(self, entries: list[Entry], training: bool) -> list[dict[str, Any]]:
        shares = _shares(training, training)
        folded = {}
        for param, state in self._launch(_count_edits, entries, _points, shares):
            folded[param] = {**state, "z": state["z"].clone(), "x": state["x"].clone()}
            self._launch(_fold, [Entry(local(param).clone(), folded[param])], _points, shares)
        return [folded.get(entry.param, entry.state) for entry in entries]

    def unlike(self, entries: list[Entry], training: bool) -> list[Entry]:
        return self._launch(_count_unlike, entries, _points, _shares(training, training))

    def redraw(self, entries: list[Entry], training: bool) -> None:
        self._launch(_redraw, entries, _points, _shares(training, training))

    @staticmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        z, x = slots["z"], slots["x"]
        return {**slots, "y": y_from_full(z, x, 1 - beta1), "d": x - z}

    @staticmethod
    def encode(points: Tensors) -> Tensors:
        return {slot: points[slot] for slot in ("z", "x", "v")}
