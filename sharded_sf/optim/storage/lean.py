"""Lean and compact storage: the weight is y, and the state is d = x − z and v.

y → x → y does not return the same bits, so y waits on the host while the weight shows x.
"""

from typing import Any

import torch

from sharded_sf.kernels import Element, Value, rounding
from sharded_sf.optim.entries import Entry, Tensors, local, new_slot, real_dtype
from sharded_sf.optim.storage.base import Storage, apply_rule, count_unlike
from sharded_sf.optim.weights import correction_slot, load_gradient, load_weight, read_exact, store_weight
from sharded_sf.rules.points import COMPACT_D_SCALE, x_from_lean


def _is_compact(e: Element) -> bool:
    return e.dtypes["d"] == "float16"


def _load_d(e: Element) -> Value:
    return e.load("d") * (1 / COMPACT_D_SCALE) if _is_compact(e) else e.load("d")


def _store_state(e: Element, d: Value, v: Value) -> Value:
    """Returns d as it was stored."""
    if not _is_compact(e):
        e.store("d", d)
        e.store("v", v)
        return d
    noise = rounding.noise(e.position(), e.scalar("seed", "int32"))
    d = rounding.stochastic_fp16(d.to("float32"), noise, COMPACT_D_SCALE)
    e.store("d", d * COMPACT_D_SCALE)
    e.store_bits("v", rounding.stochastic_bf16(v.to("float32"), noise))
    return d.to(e.real)


def _offset(e: Element) -> tuple[Value, Value]:
    return _load_d(e), e.scalar("shown_z_share")


def _parked_with_edits(e: Element) -> Value:
    """y while the weight shows x, moved by as much as the user moved the weight."""
    weight, y, (d, share) = e.load("weight"), e.load("exact"), _offset(e)
    edited = weight.ne(e.rounded("weight", x_from_lean(y, d, share)))
    return edited.choose(weight - share * d, y)


def _park(e: Element) -> None:
    y = load_weight(e)
    e.store("exact", y)
    e.store("weight", x_from_lean(y, *_offset(e)))


def _unpark(e: Element) -> None:
    store_weight(e, _parked_with_edits(e))


def _fold(e: Element) -> None:
    e.store("exact", _parked_with_edits(e))


def _show_y(e: Element) -> None:
    store_weight(e, e.load("exact"))


def _show_x(e: Element) -> None:
    e.store("weight", x_from_lean(e.load("exact"), *_offset(e)))


def _count_unlike(e: Element) -> None:
    y, (d, share) = e.load("exact"), _offset(e)
    # State from another storage has just had d rounded to fp16, and the model's x comes from before that.
    spread = d.abs() * 2**11 + 2**-10 if _is_compact(e) else d.abs()
    count_unlike(e, x_from_lean(y, d, share), y.abs() + spread * share)


def _share(entry: Entry) -> dict[str, float]:
    return {"shown_z_share": 1 - entry.state["beta1"]}


def _host_buffer(entry: Entry) -> torch.Tensor:
    return new_slot(entry.param, real_dtype(entry.param.dtype), "cpu")


class Lean(Storage):
    name = "lean"

    @staticmethod
    def saved_slots(real: torch.dtype) -> dict[str, torch.dtype]:
        return {"y": real, "d": real, "v": real}

    def slots(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        saved = self.saved_slots(real_dtype(dtype))
        return {"d": saved["d"], "v": saved["v"], **correction_slot(dtype, f"storage={self.name!r}")}

    @staticmethod
    def step(e: Element) -> None:
        y, d = load_weight(e), _load_d(e)
        dz, dx, v, k = apply_rule(e, load_gradient(e), y, d)
        stored = _store_state(e, d + (dx - dz), v)
        # y = z + β1·d, with d as it was stored: its rounding errors then go to x, where they fade, not to z.
        store_weight(e, y + (dz + (stored * (1 - k.z_share) - d * (1 - k.shown_z_share))))

    def start(self, entries: list[Entry]) -> None:
        """d = 0 already says so."""

    def switch(self, entries: list[Entry], training: bool) -> None:
        if training:
            self.parked = {entry.param: _host_buffer(entry) for entry in entries}
        self._launch(_park if training else _unpark, entries, self._operands, _share)
        if not training:
            self.parked.clear()

    def settle(self, entries: list[Entry], training: bool) -> bool:
        if not training:
            self._launch(_fold, entries, self._operands, _share)  # a second fold finds the same y
        return False

    def export(self, entries: list[Entry], training: bool) -> list[dict[str, Any]]:
        self.settle(entries, training)
        return [self.with_y(entry) for entry in entries]

    def with_y(self, entry: Entry) -> dict[str, Any]:
        """y is a copy in either mode: dcp.load needs the same keys in both, and fills tensors in place."""
        if entry.param in self.parked:
            y = self.parked[entry.param].clone()
        else:
            y = _host_buffer(entry)
            self._launch(read_exact, [entry], lambda entry: {**entry.tensors("correction"), "exact": local(y)})
        return {"y": y, **{name: value for name, value in entry.state.items() if name != "correction"}}

    def unlike(self, entries: list[Entry], training: bool) -> list[Entry]:
        scalars = (lambda entry: {"shown_z_share": 0.0}) if training else _share
        return self._launch(_count_unlike, entries, self._operands, scalars)

    def redraw(self, entries: list[Entry], training: bool) -> None:
        self._launch(_show_y if training else _show_x, entries, self._operands, _share)
        if training:
            self.parked.clear()

    @staticmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        y, d = slots["y"], slots["d"]
        return {**slots, "x": x_from_lean(y, d, 1 - beta1), "z": y - beta1 * d}

    @staticmethod
    def encode(points: Tensors) -> Tensors:
        return {slot: points[slot] for slot in ("y", "d", "v")}

    def _operands(self, entry: Entry) -> Tensors:
        return {**entry.tensors("d", "correction"), "exact": local(self.parked[entry.param])}


class Compact(Lean):
    """As lean, in 16 bits with stochastic rounding: d needs fp16's precision, and v needs bf16's range."""

    name = "compact"
    stochastic = True

    @staticmethod
    def saved_slots(real: torch.dtype) -> dict[str, torch.dtype]:
        return {"y": real, "d": torch.float16, "v": torch.bfloat16}

    @staticmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        y = slots["y"]
        return Lean.decode({"y": y, "d": slots["d"].to(y) / COMPACT_D_SCALE, "v": slots["v"].to(y)}, beta1)

    @staticmethod
    def encode(points: Tensors) -> Tensors:
        return {"y": points["y"], "d": (points["d"] * COMPACT_D_SCALE).half(), "v": points["v"].bfloat16()}
