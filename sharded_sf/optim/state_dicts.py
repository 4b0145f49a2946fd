"""`state_dict()` and `load_state_dict()`, as hooks inside torch's own, so that users' hooks see the real thing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from sharded_sf.optim.entries import Tensors, WeightEntry, local
from sharded_sf.optim.hyperparameters import check_hyperparameters
from sharded_sf.optim.saved_state import IncomingState
from sharded_sf.optim.work import describe

_OPTIONAL_KEYS = ("differentiable", "weight_decay_at")


class _CheckedEntry(NamedTuple):
    incoming: IncomingState
    slots: Tensors
    unshaped: Tensors
    storage: str


def export_entries(optimizer: Any, state_dict: dict[str, Any]) -> None:
    saved_state = optimizer.saved_state()
    entries = [WeightEntry(param, state) for param, state in optimizer.state.items() if state]
    with torch.inference_mode(False), torch.no_grad():
        shown = dict(zip((id(entry.state) for entry in entries), saved_state.export(entries), strict=True))
    state = state_dict["state"] = {key: shown[id(entry)] for key, entry in state_dict["state"].items() if entry}
    for group in state_dict["param_groups"]:
        # Always as long as the group: torch loads a full state dict only into one that has as many elements.
        stepped = [i if key in state and state[key]["step"] else None for i, key in enumerate(group["params"])]
        saved_state.annotate(group, stepped)


@contextmanager
def importing_entries(optimizer: Any) -> Iterator[None]:
    """Take the entries out of the hands of `load_state_dict`, which would cast them to the weights' type."""
    saved_state = optimizer.saved_state()
    checked: list[_CheckedEntry] = []
    filled_in_place: dict[torch.Tensor, Tensors] = {}  # as dcp.load does; copying these would double the memory

    def take(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        pairs = list(zip(state_dict["param_groups"], optimizer.param_groups, strict=False))
        sizes = [
            [len(group["params"]) for group in one] for one in (state_dict["param_groups"], optimizer.param_groups)
        ]
        if sizes[0] != sizes[1]:
            return state_dict  # torch has the error for this
        groups = [saved_state.adopt_group(_checked_group(optimizer, saved), live) for saved, live in pairs]
        for number, (saved, _) in enumerate(pairs):
            checked.extend(_check_entries(optimizer, state_dict["state"], saved, number))
        for (param, *_), slots, *_ in checked:
            live = optimizer.state.get(param, {})
            filled_in_place[param] = {slot: tensor for slot, tensor in slots.items() if tensor is live.get(slot)}
        if not any(filled_in_place.values()):
            saved_state.before_state_dict_load()
        return {"state": {}, "param_groups": groups}

    def put(_: Any) -> None:
        optimizer.state.update(filled_in_place)
        with saved_state.loading([entry.incoming for entry in checked], with_weights=False):
            for (param, *_), slots, unshaped, storage in checked:
                optimizer.state[param].update({name: t.to(param.device, copy=True) for name, t in unshaped.items()})
                flat = {slot: _flat(tensor, param) for slot, tensor in slots.items()}
                saved_state.inspect_entry(param, flat)
                saved_state.write(param, 0, flat, storage)

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(put, prepend=True),
    ):
        yield


def _checked_group(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in optimizer.defaults if name not in saved and name not in _OPTIONAL_KEYS]:
        raise ValueError(
            f"this is not the state of a {type(optimizer).__name__}: its groups lack {', '.join(missing)}. "
            "`sharded-sf import` converts the checkpoints of AdamW and schedulefree."
        )
    check_hyperparameters(saved)
    return saved


def _check_entries(
    optimizer: Any, state: Mapping[Any, Any], saved: dict[str, Any], number: int
) -> Iterator[_CheckedEntry]:
    live = optimizer.param_groups[number]
    # torch.distributed.checkpoint drops the state of frozen weights. That is harmless if the model holds their x.
    may_hold_y = set(saved.get("stepped") or ()) if saved.get("train_mode") else set()
    for index, (key, param) in enumerate(zip(saved["params"], live["params"], strict=True)):
        try:
            if state.get(key):
                # dcp.load fills tensors in place, but puts loaded numbers under the key as a string.
                yield _check_entry(optimizer, param, {**state[key], **state.get(str(key), {})}, saved, number)
            elif index in may_hold_y and not param.requires_grad and param.numel():
                raise ValueError(
                    "it was trained, but its state is missing, and the model was saved at y. "
                    "torch.distributed.checkpoint leaves out frozen parameters: load first, and freeze afterwards."
                )
        except ValueError as error:
            raise ValueError(f"cannot load {describe(param, live)}: {error}") from None


def _check_entry(
    optimizer: Any, param: torch.Tensor, entry: Mapping[str, Any], group: dict[str, Any], number: int
) -> _CheckedEntry:
    # For a key that only the live state has, torch's flattened state dicts give an empty dict.
    entry = {name: value for name, value in entry.items() if not isinstance(value, dict | None)}
    dtypes = optimizer.saved_state().expected_slots(param, group, entry)
    if missing := [name for name in (*optimizer.COUNTERS, *dtypes) if name not in entry]:
        raise ValueError(f"its state lacks {', '.join(missing)}")
    for slot, dtype in dtypes.items():
        if entry[slot].shape != param.shape:
            raise ValueError(f"{slot} has shape {tuple(entry[slot].shape)}")
        if not _keeps_every_bit(local(entry[slot]), dtype):
            raise ValueError(f"{slot} is {entry[slot].dtype}, but was saved as {dtype}: something has cast the state")
    counters = {name: type(start)(entry[name]) for name, start in optimizer.COUNTERS.items()}
    slots = {slot: entry[slot] for slot in dtypes}
    unshaped = optimizer.saved_state().unshaped_slots(param, entry)
    return _CheckedEntry(IncomingState(param, number, dtypes, counters), slots, unshaped, group.get("storage", "plain"))


def _keeps_every_bit(saved: torch.Tensor, dtype: torch.dtype) -> bool:
    """Tell whether a slot of this type can have become `saved` without loss. FSDP1 carries 16-bit slots as fp32."""
    if saved.dtype == dtype or dtype.itemsize > 2:
        return saved.dtype.itemsize >= min(dtype.itemsize, 4)
    return saved.dtype.itemsize > 2 and bool(((saved.to(dtype).to(saved.dtype) == saved) | saved.isnan()).all())


def _flat(saved: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """Return this rank's elements of a saved slot, in row-major order."""
    if isinstance(param, DTensor) and not isinstance(saved, DTensor):
        saved = distribute_tensor(saved, param.device_mesh, param.placements, src_data_rank=None)
    return local(saved).reshape(-1)
