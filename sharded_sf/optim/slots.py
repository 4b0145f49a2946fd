"""A live optimizer's state as a checkpoint sees it: named slots, read and written by ranges, and counters.

Schedule-Free has the saved slots of its storage. Any other optimizer has the storage "plain": the slot
"weight", and every state tensor that has the parameter's shape. A tensor with no state has only "weight".
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from sharded_sf.kernels import Launcher
from sharded_sf.kernels.element import Function
from sharded_sf.kernels.ranges import read_range, write_range
from sharded_sf.optim.base import KernelOptimizer
from sharded_sf.optim.engine import Engine, Shard
from sharded_sf.optim.entries import Entry, Tensors, local, new_slot, real_dtype
from sharded_sf.optim.schedule_free import RefinedSFAdamW
from sharded_sf.optim.weights import read_exact, write_exact

_DTYPE_SUFFIX = ".dtype"  # marks a counter that its optimizer keeps as a tensor


def slots_of(engine: Engine) -> "Slots":
    return (ScheduleFreeSlots if isinstance(engine.optimizer, RefinedSFAdamW) else Slots)(engine)


class Slots:
    """Takes any shard of the engine, stepped or fixed. Ranges count its local elements, row by row."""

    storage = "plain"

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.optimizer: Any = engine.optimizer

    def prepare_save(self) -> None:
        """Call on every rank before reading."""
        self.engine.release()

    def dtypes(self, shard: Shard) -> dict[str, torch.dtype]:
        state = self._state(shard)
        slots = {name: value.dtype for name, value in state.items() if _is_slot(name, value, shard)}
        return {"weight": torch.float32 if slots.pop("correction", None) else shard.tensor.dtype, **slots}

    def counters(self, shard: Shard) -> dict[str, Any]:
        """The rest of the state, as JSON scalars. Raises a TypeError that names anything else."""
        counters: dict[str, Any] = {}
        for name, value in self._state(shard).items():
            if _is_slot(name, value, shard):
                continue
            if isinstance(value, torch.Tensor) and value.dim() == 0:
                counters[name], counters[name + _DTYPE_SUFFIX] = value.item(), str(value.dtype).split(".")[1]
            elif isinstance(value, int | float | str | None):
                counters[name] = value
            else:
                raise TypeError(
                    f"{type(self.optimizer).__name__}'s state {name!r} of {shard.spans[0].piece.name} is neither "
                    "a number nor shaped like its parameter, so it cannot be resharded"
                )
        return counters

    def read(self, shard: Shard, slot: str, start: int, stop: int) -> torch.Tensor:
        """A flat tensor: a view of the live state where that is possible."""
        state = self._state(shard)
        if slot != "weight":
            return read_range(local(state[slot]), start, stop)
        if "correction" not in state:
            return read_range(local(shard.tensor).detach(), start, stop)
        exact = local(shard.tensor).new_empty(stop - start, dtype=torch.float32)
        self._with_correction(read_exact, shard, start, exact)
        return exact

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Enter on every rank, once nothing can go wrong. Set the groups' hyperparameters, then `reset` and
        `write` each shard. Afterwards the model computes with what was loaded, in the mode that it was in.
        """
        with self.engine.editing():
            yield

    def reset(self, shard: Shard, dtypes: Mapping[str, torch.dtype], counters: Mapping[str, Any]) -> None:
        """Make room for saved slots of these types. With only "weight" and no counters, the state is fresh."""
        if shard.group is None:
            return
        param, state = shard.tensor, self._state(shard)
        if isinstance(self.optimizer, KernelOptimizer):
            if state or counters:
                self.optimizer.allocate(param, self.optimizer.param_groups[shard.group])
                state = self._state(shard)
                if "m" in dtypes and "m" not in state:
                    state["m"] = new_slot(param, real_dtype(param.dtype))
                self.optimizer.clear(param)
                state.update(counters)
            return
        # A slot that had its weight's type gets this weight's, and "step" goes where torch's kernel wants it.
        group = self.optimizer.param_groups[shard.group]
        device = local(param).device if group.get("fused") or group.get("capturable") else "cpu"
        fresh = {
            slot: state[slot].zero_()
            if _is_slot(slot, state.get(slot), shard)
            else new_slot(param, param.dtype if dtype == dtypes["weight"] else dtype)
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

    def write(self, shard: Shard, start: int, values: Tensors, storage: str = "plain") -> None:
        """Write one range of all the saved slots, which are flat, and belong to `storage`."""
        state = self._state(shard)
        for slot, tensor in values.items():
            if slot != "weight":
                write_range(local(state[slot]), start, tensor)
            elif "correction" in state:
                self._with_correction(write_exact, shard, start, tensor.float())
            else:
                write_range(local(shard.tensor).detach(), start, tensor)

    def _state(self, shard: Shard) -> dict[str, Any]:
        state = self.optimizer.state.get(shard.tensor) or {}
        return Entry(shard.tensor, state).live_state() if isinstance(self.optimizer, KernelOptimizer) else state

    def _with_correction(self, function: Function, shard: Shard, start: int, exact: torch.Tensor) -> None:
        whole = Entry(shard.tensor, self._state(shard)).tensors("correction")
        parts = {name: read_range(tensor.detach(), start, start + len(exact)) for name, tensor in whole.items()}
        Launcher().run(function, {name: [tensor] for name, tensor in {**parts, "exact": exact}.items()}, [{}])
        if function is write_exact and not whole["weight"].is_contiguous():
            for name, part in parts.items():
                write_range(whole[name].detach(), start, part)


class ScheduleFreeSlots(Slots):
    """An entry that has taken no step is saved as a plain weight: there, z = x = y = the weight."""

    optimizer: RefinedSFAdamW

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.storage = self.optimizer.storage.name

    def prepare_save(self) -> None:
        super().prepare_save()
        self.optimizer.settle()

    def dtypes(self, shard: Shard) -> dict[str, torch.dtype]:
        state, real = self._state(shard), real_dtype(shard.tensor.dtype)
        if not state.get("step"):
            return {"weight": shard.tensor.dtype}
        return self.optimizer.storage.saved_slots(real) | ({"m": real} if "m" in state else {})

    def counters(self, shard: Shard) -> dict[str, Any]:
        return super().counters(shard) if self._state(shard).get("step") else {}

    def read(self, shard: Shard, slot: str, start: int, stop: int) -> torch.Tensor:
        if slot == "weight":
            return read_range(local(shard.tensor).detach(), start, stop)
        if slot == "y" and not self.optimizer.training:
            return read_range(local(self.optimizer.storage.parked[shard.tensor]), start, stop)
        return super().read(shard, "weight" if slot == "y" else slot, start, stop)

    @contextmanager
    def loading(self) -> Iterator[None]:
        training = self.optimizer.training
        with super().loading():
            self.optimizer.forget_weights()
            yield
        if not training:
            self.optimizer.eval()

    def write(self, shard: Shard, start: int, values: Tensors, storage: str = "plain") -> None:
        """Also converts from another storage."""
        if "weight" in values:
            write_range(local(shard.tensor).detach(), start, values["weight"])
            return
        beta1, real = self._state(shard)["beta1"], real_dtype(shard.tensor.dtype)
        if storage != self.storage:
            values = self.optimizer.convert(values, storage, beta1) | {s: values[s] for s in values.keys() & {"m"}}
        values = dict(values)
        if self.storage == "full":
            values["y"] = self.optimizer.storage.decode({s: values[s].to(real) for s in "zx"}, beta1)["y"]
        y = values.pop("y")
        super().write(shard, start, {"weight": y, **values})


def _is_slot(name: str, value: Any, shard: Shard) -> bool:
    return isinstance(value, torch.Tensor) and name != "step" and value.shape == shard.tensor.shape
