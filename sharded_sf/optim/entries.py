"""A parameter with its state, as plain local tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import TensorMeta

from sharded_sf.kernels import Launcher
from sharded_sf.kernels.element import Function

Tensors = dict[str, torch.Tensor]


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def new_slot(param: torch.Tensor, dtype: torch.dtype, device: str | None = None) -> torch.Tensor:
    """Zeros with the parameter's layout: a DTensor for a DTensor, which is what users' own `dcp.save` needs."""
    zeros = torch.zeros_like(local(param), dtype=dtype, device=device, requires_grad=False)
    if not isinstance(param, DTensor):
        return zeros
    # Not `from_local`, which would move offloaded state to the mesh's device.
    spec = replace(param._spec, tensor_meta=TensorMeta(param.shape, param.stride(), dtype))
    return DTensor(zeros, spec, requires_grad=False)


def real_dtype(weight: torch.dtype) -> torch.dtype:
    """The type of the arithmetic."""
    return torch.promote_types(weight, torch.float32)


class Entry(NamedTuple):
    param: torch.Tensor
    state: dict[str, Any]

    def live_state(self) -> dict[str, Any]:
        """The state, once rid of correction bits that a cast of the model has made meaningless."""
        if self.param.dtype != torch.bfloat16:
            self.state.pop("correction", None)
        return self.state

    def tensors(self, *slots: str) -> Tensors:
        """The weight, and those of `slots` that this entry has."""
        state = self.live_state()
        found = {slot: local(state[slot]) for slot in slots if slot in state}
        return {"weight": local(self.param), **found}


def launch_each(
    launcher: Launcher,
    function: Function,
    entries: Iterable[Entry],
    operands: Callable[[Entry], Tensors],
    scalars: Callable[[Entry], Mapping[str, float]] = lambda entry: {},
) -> list[Entry]:
    """Run `function` on entries. Returns those whose total is not zero, which waits for the device."""
    alike: dict[tuple[str, ...], list[tuple[Entry, Tensors]]] = defaultdict(list)
    for entry in entries:
        tensors = operands(entry)
        alike[tuple(tensors)].append((entry, tensors))
    flagged: list[Entry] = []
    for names, jobs in alike.items():
        columns = {name: [tensors[name] for _, tensors in jobs] for name in names}
        totals = launcher.run(function, columns, [scalars(entry) for entry, _ in jobs], range(len(jobs)))
        if totals is not None:
            flagged += [entry for (entry, _), total in zip(jobs, totals.tolist(), strict=True) if total]
    return flagged


def without(entries: Sequence[Entry], others: Sequence[Entry]) -> list[Entry]:
    excluded = {id(entry.param) for entry in others}
    return [entry for entry in entries if id(entry.param) not in excluded]
