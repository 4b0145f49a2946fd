"""The tensors that a Schedule-Free method keeps for each weight. Optimizers, checkpoints and importers all ask here."""

from collections.abc import Iterable
from typing import NamedTuple


class Slot(NamedTuple):
    """One tensor of state. It has the weight's shape, and starts as zeros."""

    name: str
    compact_dtype: str | None = None  # its 16-bit type in compact storage, if it can bear one
    option: str | None = None  # the slot is needed only in groups where this option is not 0


# What a save holds of z and x in each storage. d is x − z.
POINT_SLOTS = {
    "full": (Slot("z"), Slot("x")),
    "lean": (Slot("y"), Slot("d")),
    "compact": (Slot("y"), Slot("d", "float16")),
}


def saved_dtypes(storage: str, direction_slots: Iterable[Slot], real: str) -> dict[str, str]:
    """Return the type of each slot in a save, where `real` is the type of the arithmetic."""
    slots = (*POINT_SLOTS[storage], *direction_slots)
    return {slot.name: slot.compact_dtype if storage == "compact" and slot.compact_dtype else real for slot in slots}
