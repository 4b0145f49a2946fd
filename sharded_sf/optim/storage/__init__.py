"""The three ways to keep z, x and a direction's slots."""

from sharded_sf.optim.entries import Tensors
from sharded_sf.optim.storage.base import Storage
from sharded_sf.optim.storage.full import Full
from sharded_sf.optim.storage.lean import Compact, Lean
from sharded_sf.rules.slots import POINT_SLOTS

STORAGES: dict[str, type[Storage]] = {"full": Full, "lean": Lean, "compact": Compact}


def convert(slots: Tensors, source: str, target: str, beta1: float) -> Tensors:
    """Convert saved slots from one storage to another. Types are left to the copy that puts them in place."""
    if source == target:
        return slots
    points = STORAGES[source].decode(slots, beta1)
    replaced = {slot.name for slot in POINT_SLOTS[source]}
    return {name: slots[name] for name in slots.keys() - replaced} | STORAGES[target].encode(points)
