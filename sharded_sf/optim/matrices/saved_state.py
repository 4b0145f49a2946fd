"""How saves see the state of an optimizer that treats matrices apart."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from sharded_sf.optim.entries import Tensors, WeightEntry, real_dtype
from sharded_sf.optim.saved_state import IncomingState, KernelState, ScheduleFreeState

MOMENTUM = "momentum"  # what a checkpoint calls a matrix's M, so that it is never taken for one of Adam's moments


class MatrixState(KernelState):
    slots_may_differ = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._shared, self._adam = optimizer.MOMENTUM_SLOT, optimizer.ADAM_SLOT

    def prepare_save(self) -> None:
        super().prepare_save()
        self.optimizer.check_loaded_roles()
        for param, state in self.optimizer.state.items():
            if self._adam in state:
                self.optimizer.fit_adam_slot(param, self.optimizer.layout())

    def dtypes(self, tensor: torch.Tensor, name: str) -> dict[str, torch.dtype]:
        dtypes = super().dtypes(tensor, name)
        if self._shared not in dtypes:
            return dtypes
        dtypes.pop(self._adam, None)
        if self.is_matrix(name):
            dtypes[MOMENTUM] = dtypes.pop(self._shared)
        elif (slot := self._state(tensor).get(self._adam)) is not None:
            dtypes[self._adam] = slot.dtype
        return dtypes

    def is_matrix(self, name: str) -> bool:
        return bool(self.optimizer.layout().places[name].stack)

    def mismatch(self, name: str, slots: Collection[str]) -> str | None:
        if len(slots) == 1 or (MOMENTUM in slots) == self.is_matrix(name):
            return None
        return f'{name} was {"" if MOMENTUM in slots else "not "}trained as a matrix; say so with its group\'s "matrix"'

    def read(self, tensor: torch.Tensor, slot: str, start: int, stop: int) -> torch.Tensor:
        first = self._start_in_adam_slot(tensor, start) if slot == self._adam else start
        return super().read(tensor, self._shared if slot == MOMENTUM else slot, first, first + stop - start)

    def write(self, tensor: torch.Tensor, start: int, values: Tensors, storage: str = "plain") -> None:
        values = {self._shared if slot == MOMENTUM else slot: flat for slot, flat in values.items()}
        if (flat := values.pop(self._adam, None)) is not None and self._state(tensor).get(self._adam) is not None:
            self.write_slot(tensor, self._adam, self._start_in_adam_slot(tensor, start), flat)
        super().write(tensor, start, values, storage)

    def export(self, entries: list[WeightEntry]) -> list[dict[str, Any]]:
        """Return the entries as `state_dict()` shows them.

        A matrix shows M under both names. A fresh optimizer does not know the roles, and dcp.load asks for both.
        """
        exported = super().export(entries)
        return [e | {self._adam: e[self._shared]} if e.get(self._adam, 0) is None else e for e in exported]

    def expected_slots(
        self, param: torch.Tensor, group: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> dict[str, torch.dtype]:
        slots = {
            slot: dtype for slot, dtype in super().expected_slots(param, group, saved).items() if slot != self._adam
        }
        adam = saved.get(self._adam)
        is_like_the_weight = adam is not None and adam.shape == param.shape and adam.dtype == real_dtype(param.dtype)
        return slots | ({self._adam: real_dtype(param.dtype)} if is_like_the_weight else {})

    def unshaped_slots(self, param: torch.Tensor, saved: Mapping[str, Any]) -> Tensors:
        adam = saved.get(self._adam)
        return {self._adam: adam} if adam is not None and adam.shape != param.shape else {}

    def inspect_entry(self, param: torch.Tensor, slots: Tensors) -> None:
        """Note the role that the values give away. A state dict has no names, so nothing else tells it."""
        shared, adam = slots[self._shared], slots.get(self._adam)
        if adam is not None and adam.any():
            is_shown_twice = torch.allclose(adam, shared.to(adam), rtol=0, atol=0, equal_nan=True)  # see `export`
            self.optimizer.loaded_as_matrix[param] = is_shown_twice
        elif self._shared == "v" and (shared < 0).any():  # a mean of squares is never negative
            self.optimizer.loaded_as_matrix[param] = True

    def _make_room(self, incoming: IncomingState) -> None:
        self.optimizer.loaded_as_matrix.pop(incoming.param, None)
        # The Adam slot is never made from the saved types, which for a ZeRO partition are only its first weight's.
        dtypes = {slot: dtype for slot, dtype in incoming.dtypes.items() if slot != self._adam}
        kept = self._state(incoming.param).pop(self._adam, None) if self._adam in incoming.dtypes else None
        super()._make_room(incoming._replace(dtypes=dtypes))
        if kept is not None:  # it may be what is about to be written
            self._state(incoming.param)[self._adam] = kept

    def _start_in_adam_slot(self, tensor: torch.Tensor, start: int) -> int:
        if self.optimizer.engine is None or self._state(tensor)[self._adam].shape == tensor.shape:
            return start
        places = (place for place in self.optimizer.layout().places_in[tensor] if not place.stack)
        place = next(place for place in places if 0 <= start - place.span.offset < place.span.piece.numel)
        return place.adam_offset + start - place.span.offset


class ScheduleFreeMatrixState(MatrixState, ScheduleFreeState):
    pass
