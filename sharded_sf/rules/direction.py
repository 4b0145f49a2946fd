"""What a Schedule-Free method adds to the averaging: a way to turn the gradient into a step of z."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sharded_sf.rules.slots import Slot


class Direction(NamedTuple):
    """The rule of one Schedule-Free method. `rules/adam.py` is an example.

    Attributes:
        method: the name by which checkpoints tell this method from others.
        slots: the state that the rule keeps for each weight.
        coefficient_type: a named tuple of the numbers that `update` needs. Its fields' names must differ from
            those of `averaging.AveragingCoefficients`.
        coefficients: makes that tuple from a parameter group, the step t and the rate γ.
        update: takes one element's gradient, its slots by name, and the coefficients. Returns γ·u and the new slots.
    """

    method: str
    slots: tuple[Slot, ...]
    coefficient_type: Any
    coefficients: Callable[[Mapping[str, Any], int, float], Any]
    update: Callable[[Any, Mapping[str, Any], Any], tuple[Any, dict[str, Any]]]

    def slots_for(self, group: Mapping[str, Any]) -> list[Slot]:
        """Return the slots that a group's options call for."""
        return [slot for slot in self.slots if slot.option is None or group[slot.option]]
