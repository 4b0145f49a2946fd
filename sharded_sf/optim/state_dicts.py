"""`state_dict()` and `load_state_dict()`, as hooks inside torch's own, so that users' hooks see the real thing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from sharded_sf.optim.entries import local, new_slot
from sharded_sf.optim.flattened import is_flattened, narrow, widen
from sharded_sf.optim.hyperparameters import check_hyperparameters
from sharded_sf.optim.work import describe

if TYPE_CHECKING:
    from sharded_sf.optim.base import KernelOptimizer

# Which of a group's parameters have been stepped. `set_state_dict` drops the state of frozen ones in silence.
_STEPPED = "stepped"


def export_entries(optimizer: Any, state_dict: dict[str, Any]) -> None:
    entries = optimizer._entries()
    with torch.inference_mode(False), torch.no_grad():
        shown = dict(zip((id(entry.state) for entry in entries), optimizer._export(entries), strict=True))
        shown |= {id(state): widen(shown[id(state)]) for param, state in entries if is_flattened(param)}
    state = state_dict["state"] = {key: shown[id(entry)] for key, entry in state_dict["state"].items() if entry}
    for group in state_dict["param_groups"]:
        group[_STEPPED] = [i for i, key in enumerate(group["params"]) if key in state and state[key]["step"]]


@contextmanager
def importing_entries(optimizer: KernelOptimizer) -> Iterator[None]:
    """Take the entries out of the hands of `load_state_dict`, which would cast them to the weights' type."""
    entries: dict[torch.Tensor, dict[str, Any]] = {}

    def take(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        groups = [dict(group) for group in state_dict["param_groups"]]
        if [len(group["params"]) for group in groups] != [len(g["params"]) for g in optimizer.param_groups]:
            return state_dict  # torch has the error for this
        for saved, live in zip(groups, optimizer.param_groups, strict=True):
            entries.update(_read_group(optimizer, state_dict["state"], saved, live))
            saved.update({name: live[name] for name in ("storage",) if name in live})
        return {"state": {}, "param_groups": groups}

    def put(_: Any) -> None:
        optimizer.state.update(entries)
        optimizer._launcher.forget()
        optimizer._loaded()

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(put, prepend=True),
    ):
        yield


def _read_group(
    optimizer: KernelOptimizer, state: Mapping[Any, Any], saved: dict[str, Any], live: dict[str, Any]
) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
    if missing := [name for name in optimizer.defaults if name not in saved and name != "differentiable"]:
        raise ValueError(
            f"this is not the state of a {type(optimizer).__name__}: its groups lack {', '.join(missing)}. "
            "`sharded-sf import` converts the checkpoints of AdamW and schedulefree."
        )
    check_hyperparameters(saved)
    stepped = set(saved.pop(_STEPPED, ()))
    for index, (key, param) in enumerate(zip(saved["params"], live["params"], strict=True)):
        if is_flattened(param) and not param.numel():
            continue  # for a weight of which this rank holds nothing, FSDP1 passes the live entry, not the saved one
        try:
            if state.get(key):
                with torch.inference_mode(False), torch.no_grad():
                    entry = optimizer._import(
                        param, narrow(state[key], saved) if is_flattened(param) else state[key], saved
                    )
                yield param, entry
            elif index in stepped and not param.requires_grad:
                raise ValueError(
                    "it was trained, but its state is missing. torch.distributed.checkpoint leaves out "
                    "frozen parameters: load first, and freeze afterwards."
                )
        except ValueError as error:
            raise ValueError(f"cannot load {describe(param, live)}: {error}") from None


def copy_entry(
    optimizer: KernelOptimizer,
    param: torch.Tensor,
    saved: Mapping[str, Any],
    slots: Mapping[str, torch.dtype],
) -> dict[str, Any]:
    """The saved counters, and the saved slots in the layout of `param`."""
    if missing := [name for name in (*optimizer.COUNTERS, *slots) if name not in saved and name != "correction"]:
        raise ValueError(f"its state lacks {', '.join(missing)}")
    entry = {name: type(start)(saved[name]) for name, start in optimizer.COUNTERS.items()}
    live = optimizer.state.get(param, {})
    for slot, dtype in slots.items():
        if slot not in saved:
            entry[slot] = new_slot(param, dtype)
        elif saved[slot] is live.get(slot):  # filled in place, as dcp.load does
            entry[slot] = saved[slot]
        else:
            entry[slot] = copy_slot(param, slot, saved[slot], dtype)
    return entry


def copy_slot(
    param: torch.Tensor, slot: str, saved: torch.Tensor, dtype: torch.dtype, device: str | None = None
) -> torch.Tensor:
    if saved.dtype.itemsize < min(dtype.itemsize, 4) or saved.dtype.itemsize > 2 == dtype.itemsize:
        raise ValueError(f"{slot} is {saved.dtype}, but was saved as {dtype}: something has cast the state")
    if saved.shape != param.shape:
        raise ValueError(f"{slot} has shape {tuple(saved.shape)}")
    if isinstance(param, DTensor) and not isinstance(saved, DTensor):
        saved = distribute_tensor(saved, param.device_mesh, param.placements, src_data_rank=None)
    copy = new_slot(param, dtype, device)
    local(copy).copy_(local(saved))
    return copy
