"""A live optimizer's state as saves see it: named slots, read and written by ranges, and counters.

Checkpoints and `load_state_dict()` both load through `loading` and `write`. A Schedule-Free optimizer has the saved
slots of its storage. Any other has the storage "plain": the slot "weight", and every state tensor that has the
parameter's shape. A tensor with no state has only "weight".
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from sharded_sf.kernels.ranges import read_range, write_range
from sharded_sf.optim.entries import Tensors, WeightEntry, local, new_slot
from sharded_sf.optim.storage import STORAGES, convert
from sharded_sf.optim.weights import read_weight, write_weight
from sharded_sf.rules.adam import ADAM
from sharded_sf.rules.points import Point

# What `state_dict()` notes in each Schedule-Free group: whether a model saved now may hold y, and which weights have
# taken a step. Live groups have the keys too, since a flattened state dict is loaded only into keys that are there.
SAVE_NOTES = {"train_mode": None, "stepped": None}
_DTYPE_SUFFIX = ".dtype"  # marks a counter that its optimizer keeps as a tensor


class IncomingState(NamedTuple):
    """The state that is about to be loaded for a tensor. With no slots but "weight" and no counters, it is fresh."""

    param: torch.Tensor
    group: int
    dtypes: Mapping[str, torch.dtype]
    counters: Mapping[str, Any]


class SavedState:
    """The state of any optimizer. Tensors may be its own or not, and ranges count local elements, row by row."""

    storage = "plain"
    slots_may_differ = False  # between the weights in one flat partition

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def method(self) -> str:
        """The name of the method. State can be loaded only into an optimizer with the same one."""
        return type(self.optimizer).__name__

    def prepare_save(self) -> None:
        """Bring the state up to date for a save. Call it on every rank before reading."""

    def dtypes(self, tensor: torch.Tensor, name: str) -> dict[str, torch.dtype]:
        slots = {key: value.dtype for key, value in self._state(tensor).items() if _is_slot(key, value, tensor)}
        return {"weight": torch.float32 if slots.pop("correction", None) else tensor.dtype, **slots}

    def counters(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        """Return the rest of the state, as JSON scalars. Raises a TypeError that names anything else."""
        counters: dict[str, Any] = {}
        for key, value in self._state(tensor).items():
            if _is_slot(key, value, tensor):
                continue
            if isinstance(value, torch.Tensor) and value.dim() == 0:
                counters[key], counters[key + _DTYPE_SUFFIX] = value.item(), str(value.dtype).split(".")[1]
            elif isinstance(value, int | float | str | None):
                counters[key] = value
            else:
                raise TypeError(
                    f"{type(self.optimizer).__name__}'s state {key!r} of {name} is neither "
                    "a number nor shaped like its parameter, so it cannot be resharded"
                )
        return counters

    def mismatch(self, name: str, slots: Collection[str]) -> str | None:
        """Say why a weight cannot go on from these saved slots of the same method, if it cannot."""
        return None

    def read(self, tensor: torch.Tensor, slot: str, start: int, stop: int) -> torch.Tensor:
        """Return a range of a slot as a flat tensor, which is a view of the live state where that is possible."""
        if slot == "weight":
            return read_weight(WeightEntry(tensor, self._state(tensor)), start, stop)
        return read_range(local(self._state(tensor)[slot]), start, stop)

    @contextmanager
    def loading(self, incoming: Iterable[IncomingState], *, with_weights: bool) -> Iterator[None]:
        """Make room for saved state, which the block then passes to `write`.

        `with_weights` says that the save has the model too.
        """
        with torch.inference_mode(False), torch.no_grad():
            for one in incoming:
                self._make_room(one)
            yield

    def write(self, tensor: torch.Tensor, start: int, values: Tensors, storage: str = "plain") -> None:
        """Write one range of all the saved slots, which are flat, and belong to `storage`."""
        for slot, flat in values.items():
            self.write_slot(tensor, slot, start, flat)

    def write_slot(self, tensor: torch.Tensor, slot: str, start: int, flat: torch.Tensor) -> None:
        if slot == "weight":
            write_weight(WeightEntry(tensor, self._state(tensor)), start, flat)
        else:
            write_range(local(self._state(tensor)[slot]), start, flat)

    def _make_room(self, incoming: IncomingState) -> None:
        param, number, dtypes, counters = incoming
        state, group = self._state(param), self.optimizer.param_groups[number]
        # A slot that had its weight's type gets this weight's, and "step" goes where torch's kernel wants it.
        device = local(param).device if group.get("fused") or group.get("capturable") else "cpu"
        fresh = {
            slot: state[slot].zero_()
            if _is_slot(slot, state.get(slot), param)
            else new_slot(param, param.dtype if dtype == dtypes.get("weight") else dtype)
            for slot, dtype in dtypes.items()
            if slot != "weight"
        }
        for name, value in counters.items():
            if dtype_name := counters.get(name + _DTYPE_SUFFIX):
                fresh[name] = torch.tensor(value, dtype=getattr(torch, dtype_name), device=device)
            elif not name.endswith(_DTYPE_SUFFIX):
                fresh[name] = value
        self.optimizer.state.pop(param, None)
        if fresh:
            self.optimizer.state[param] = fresh

    def _state(self, tensor: torch.Tensor) -> dict[str, Any]:
        return self.optimizer.state.get(tensor) or {}


class KernelState(SavedState):
    """The state of one of our optimizers, which also says what its `state_dict()` holds."""

    def counters(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        state = self._state(tensor)
        return {key: state[key] for key in self.optimizer.COUNTERS} if state else {}

    def export(self, entries: list[WeightEntry]) -> list[dict[str, Any]]:
        """Return the entries as `state_dict()` shows them."""
        return [entry.state for entry in entries]

    def annotate(self, group: dict[str, Any], stepped: list[int | None]) -> None:
        """Add to a group of `state_dict()`, given the places of its weights that have taken a step."""

    def expected_slots(
        self, param: torch.Tensor, group: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> dict[str, torch.dtype]:
        """Return the slots that an entry of a `state_dict()` must have."""
        slots = self.optimizer._slots(group, param.dtype)
        return {slot: dtype for slot, dtype in slots.items() if slot != "correction" or slot in saved}

    def unshaped_slots(self, param: torch.Tensor, saved: Mapping[str, Any]) -> Tensors:
        """Return the slots of such an entry that rightly have another shape than the weight.

        They are copied as they are.
        """
        return {}

    def inspect_entry(self, param: torch.Tensor, slots: Tensors) -> None:
        """Learn from the slots of such an entry, which are about to be written."""

    def adopt_group(self, saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """Return the group that a group of a `state_dict()` becomes. Raises if it is another method's."""
        return {key: value for key, value in saved.items() if key not in SAVE_NOTES}

    def before_state_dict_load(self) -> None:
        """Prepare for the live state to be replaced, while it is still whole."""

    def clear(self) -> None:
        """Put all state back to how it was allocated."""
        fresh = [IncomingState(param, 0, {}, {}) for param, state in self.optimizer.state.items() if state]
        with self.loading(fresh, with_weights=True):
            pass

    def _make_room(self, incoming: IncomingState) -> None:
        param, number, dtypes, counters = incoming
        if counters:
            self.optimizer.allocate(param, self.optimizer.param_groups[number])
        if state := self._state(param):
            for slot, value in state.items():
                if slot not in dtypes and isinstance(value, torch.Tensor):
                    local(value).zero_()
            state.update({**self.optimizer.COUNTERS, **counters})

    def _state(self, tensor: torch.Tensor) -> dict[str, Any]:
        return WeightEntry(tensor, super()._state(tensor)).live_state()


class ScheduleFreeState(KernelState):
    """In a checkpoint, an entry that has taken no step is a plain weight: there, z = x = y = the weight."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._modes, self._direction = optimizer.modes, optimizer.DIRECTION
        self.storage = self._modes.storage.name

    @property
    def method(self) -> str:
        return self._direction.method

    def prepare_save(self) -> None:
        self._modes.absorb_edits()

    def dtypes(self, tensor: torch.Tensor, name: str) -> dict[str, torch.dtype]:
        state = self._state(tensor)
        if not state.get("step"):
            return {"weight": tensor.dtype}
        return self._modes.storage.saved_slots(tensor.dtype, [s for s in self._direction.slots if s.name in state])

    def counters(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        return super().counters(tensor, name) if self._state(tensor).get("step") else {}

    def read(self, tensor: torch.Tensor, slot: str, start: int, stop: int) -> torch.Tensor:
        if slot == "weight":
            return read_range(local(tensor).detach(), start, stop)
        return self._modes.storage.read(WeightEntry(tensor, self._state(tensor)), slot, start, stop, self._modes.point)

    def export(self, entries: list[WeightEntry]) -> list[dict[str, Any]]:
        return self._modes.export(entries)

    def annotate(self, group: dict[str, Any], stepped: list[int | None]) -> None:
        group["train_mode"] = self._modes.shows is Point.Y and not self.optimizer.hooks.are_on
        group["stepped"] = stepped

    def expected_slots(
        self, param: torch.Tensor, group: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> dict[str, torch.dtype]:
        slots = [slot for slot in self._direction.slots if slot.option is None or slot.name in saved]
        return STORAGES[group["storage"]].saved_slots(param.dtype, slots)

    def adopt_group(self, saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        if (method := saved.get("method", ADAM.method)) != self.method:
            raise ValueError(f"this is the state of {method}, not of {self.method}")
        return saved | SAVE_NOTES | {"storage": live["storage"]}

    def before_state_dict_load(self) -> None:
        if self._modes.point:
            # If the model's load never comes, its saves must not hold the old y.
            self.optimizer.before_weights_are_read()

    @contextmanager
    def loading(self, incoming: Iterable[IncomingState], *, with_weights: bool) -> Iterator[None]:
        self._modes.state = self.optimizer.state
        with super().loading(incoming, with_weights=with_weights):
            stepped = [WeightEntry(param, state) for param, state in self.optimizer.state.items() if state.get("step")]
            self._modes.storage.prepare_load(stepped)
            yield
            self._modes.after_state_load(rewrite_weights=with_weights)
        self.optimizer.search.expect_switch(self._modes.point is None)

    def write(self, tensor: torch.Tensor, start: int, values: Tensors, storage: str = "plain") -> None:
        """Also converts from another storage."""
        entry = WeightEntry(tensor, self._state(tensor))
        if "weight" in values:
            write_range(local(tensor).detach(), start, values["weight"])
        elif entry.state["step"]:
            for slot, flat in convert(values, storage, self.storage, entry.state["beta1"]).items():
                write_range(self._modes.storage.home_of(entry, slot), start, flat)

    def _make_room(self, incoming: IncomingState) -> None:
        param, number, dtypes, counters = incoming
        is_written = bool(counters.get("step"))
        super()._make_room(IncomingState(param, number, dtypes if is_written else {}, counters))
        if is_written:  # it may have slots that the group's options no longer call for
            saved = [slot for slot in self._direction.slots if slot.name in dtypes]
            live, state = self._modes.storage.live_slots(param.dtype, saved), self._state(param)
            state.update({slot: new_slot(param, dtype) for slot, dtype in live.items() if slot not in state})


def saved_state_of(optimizer: Any) -> SavedState:
    return optimizer.saved_state() if hasattr(optimizer, "saved_state") else SavedState(optimizer)


def _is_slot(name: str, value: Any, tensor: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and name != "step" and value.shape == tensor.shape
