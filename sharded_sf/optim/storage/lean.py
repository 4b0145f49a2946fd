"""Lean and compact storage: the weight is y, and the state has d = x − z.

y → x → y does not return the same bits, so y is parked on the host while the weight shows x.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from sharded_sf.kernels import Element, Value, rounding
from sharded_sf.kernels.element import Function
from sharded_sf.optim.entries import Tensors, WeightEntry, local, new_slot
from sharded_sf.optim.storage.base import Columns, Storage, apply_rules, columns_of, count_mismatches
from sharded_sf.optim.storage.parking import Parking
from sharded_sf.optim.weights import correction_slot, load_weight, read_exact, read_weight, store_weight
from sharded_sf.rules.direction import Direction
from sharded_sf.rules.points import COMPACT_D_SCALE, Point, d_from_compact, x_from_lean
from sharded_sf.rules.slots import Slot


def _is_compact(e: Element) -> bool:
    return e.dtypes["d"] == "float16"


def _load_d(e: Element) -> Value:
    return d_from_compact(e.load("d")) if _is_compact(e) else e.load("d")


def _store_state(e: Element, d: Value, slots: dict[str, Value]) -> None:
    """Store d and the direction's slots, rounding the 16-bit ones stochastically."""
    if not _is_compact(e):
        for name, value in {"d": d, **slots}.items():
            e.store(name, value)
        return
    noise = rounding.noise(e.position(), e.scalar("seed", "int32"))
    d = rounding.stochastic_fp16(d.to("float32"), noise, COMPACT_D_SCALE)
    e.store("d", d * COMPACT_D_SCALE)
    for name, value in slots.items():
        if e.dtypes[name] == "bfloat16":
            e.store_bits(name, rounding.stochastic_bf16(value.to("float32"), noise))
        else:
            e.store(name, value)


# In these kernels "exact" is the parked y, and "z_share" is z's share in y.


def _x(e: Element, y: Value) -> Value:
    return x_from_lean(y, _load_d(e), e.scalar("z_share"))


def _parked_with_edits(e: Element) -> Value:
    """Return y while the weight shows x, moved by as much as the user moved the weight."""
    weight, y, d, z_share = e.load("weight"), e.load("exact"), _load_d(e), e.scalar("z_share")
    edited = weight != e.rounded("weight", x_from_lean(y, d, z_share))
    return edited.choose(weight - z_share * d, y)


def _park(e: Element) -> None:
    y = load_weight(e)
    e.store("exact", y)
    e.store("weight", _x(e, y))


def _unpark(e: Element) -> None:
    store_weight(e, _parked_with_edits(e))


def _absorb_edits(e: Element) -> None:
    e.store("exact", _parked_with_edits(e))


def _rewrite_as_y(e: Element) -> None:
    store_weight(e, e.load("exact"))


def _rewrite_as_x(e: Element) -> None:
    e.store("weight", _x(e, e.load("exact")))


def _count_mismatches_with_y(e: Element) -> None:
    y = e.load("exact")
    count_mismatches(e, y, y.abs())


def _count_mismatches_with_x(e: Element) -> None:
    y, d = e.load("exact"), _load_d(e).abs()
    # State from another storage has just had d rounded to fp16, and the model's x comes from before that.
    spread = d * 2**11 + 2**-10 if _is_compact(e) else d
    count_mismatches(e, _x(e, y), y.abs() + spread * e.scalar("z_share"))


class Lean(Storage):
    """Keeps only d = x − z, and uses the weight itself as y."""

    name = "lean"
    placeholders: ClassVar[dict[str, None]] = {"y": None}

    def __init__(self) -> None:
        super().__init__()
        self._parking = Parking()

    @classmethod
    def live_slots(cls, dtype: torch.dtype, direction_slots: Iterable[Slot]) -> dict[str, torch.dtype]:
        slots = {slot: saved for slot, saved in cls.saved_slots(dtype, direction_slots).items() if slot != "y"}
        return slots | correction_slot(dtype, f"storage={cls.name!r}")

    @classmethod
    def _step(cls, direction: Direction, e: Element) -> None:
        y, d = load_weight(e), _load_d(e)
        dz, dx, slots, k = apply_rules(direction, e, y, d)
        new_d = d + (dx - dz)
        _store_state(e, new_d, slots)
        # y = x − (1−β1)·d, with d before it is rounded. Its rounding errors then go mostly to z, where the gradients
        # correct them, and not to x, where they hardly see them. The rounded d would put y's increments on a grid,
        # on which a late run's tiny dx is lost.
        store_weight(e, y + (dx - (new_d * k.z_share - d * k.old_z_share)))

    def switch(self, entries: list[WeightEntry], wanted: Point) -> None:
        self._run(_park if wanted is Point.X else _unpark, entries)

    def absorb_edits(self, entries: list[WeightEntry], shown: Point) -> bool:
        if shown is Point.X:
            self._run(_absorb_edits, entries)  # the way back to y finds the same value again
        return False

    def export(self, entries: list[WeightEntry], shown: Point | None, *, on_host: bool) -> list[dict[str, Any]]:
        places = self._parking.places([param for param, _ in entries])
        self._run(read_exact, [entry for entry in entries if shown is Point.Y or not entry.state["step"]])
        if shown:
            self.absorb_edits([entry for entry in entries if entry.state["step"]], shown)
        return [
            {name: value for name, value in state.items() if name != "correction"}
            | {"y": y if on_host else _placed_like_slot(state["d"], y)}
            for (_, state), y in zip(entries, places, strict=True)
        ]

    def read(self, entry: WeightEntry, slot: str, start: int, stop: int, shown: Point | None) -> torch.Tensor:
        if slot == "y" and shown is Point.Y:
            return read_weight(entry, start, stop)
        return super().read(entry, slot, start, stop, shown)

    def prepare_load(self, entries: list[WeightEntry]) -> None:
        super().prepare_load(entries)
        self._parking = Parking()  # an earlier `state_dict()` may still show the old places
        self._parking.places([param for param, _ in entries])

    def home_of(self, entry: WeightEntry, slot: str) -> torch.Tensor:
        return self._parking.places([entry.param])[0] if slot == "y" else super().home_of(entry, slot)

    def mismatched(self, entries: list[WeightEntry], point: Point) -> list[WeightEntry]:
        return self._run(_count_mismatches_with_x if point is Point.X else _count_mismatches_with_y, entries)

    def rewrite_weights(self, entries: list[WeightEntry], point: Point) -> None:
        self._run(_rewrite_as_x if point is Point.X else _rewrite_as_y, entries)

    @staticmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        y, d = slots["y"], slots["d"]
        return {"y": y, "d": d, "x": x_from_lean(y, d, 1 - beta1), "z": y - beta1 * d}

    @staticmethod
    def encode(points: Tensors) -> Tensors:
        return {"y": points["y"], "d": points["d"]}

    def _operands(self, entries: list[WeightEntry]) -> Iterable[tuple[list[WeightEntry], Columns]]:
        corrected = [entry for entry in entries if "correction" in entry.state and "correction" in entry.live_state()]
        plain = [entry for entry in entries if "correction" not in entry.state] if corrected else entries
        for lot, slots in (plain, ["d"]), (corrected, ["d", "correction"]):
            if lot:
                yield lot, columns_of(lot, *slots) | {"exact": self._parking.places([param for param, _ in lot])}

    def _run(self, function: Function, entries: list[WeightEntry]) -> list[WeightEntry]:
        flagged = self._launch(function, entries, Point.Y, Point.Y)
        if torch.cuda.is_initialized():  # the host may use the parked y next, or free it
            for device in {local(param).device for param, _ in entries if local(param).is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        return flagged


def _placed_like_slot(slot: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return y on the device and mesh of another slot. torch loads a full state dict only into state on one device."""
    if not isinstance(slot, DTensor):
        return y.to(slot.device)
    sharded = new_slot(slot, y.dtype)
    local(sharded).copy_(y)
    return sharded


class Compact(Lean):
    """As lean, with 16-bit slots that are rounded stochastically. d needs fp16's precision."""

    name = "compact"
    stochastic = True

    @staticmethod
    def decode(slots: Tensors, beta1: float) -> Tensors:
        return Lean.decode({"y": slots["y"], "d": d_from_compact(slots["d"].to(slots["y"]))}, beta1)

    @staticmethod
    def encode(points: Tensors) -> Tensors:
        return {"y": points["y"], "d": points["d"] * COMPACT_D_SCALE}
