"""A parameter with its state, as plain local tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

Tensors = dict[str, torch.Tensor]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements that this rank holds, as a tensor that shares their memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    if not torch.is_grad_enabled():
        return tensor.to_local()
    with torch.no_grad():
        return tensor.to_local()


def new_slot(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return zeros with the parameter's layout. A DTensor gets a DTensor, which users' own `dcp.save` needs."""
    return torch.zeros_like(param, dtype=dtype, requires_grad=False)


def real_dtype(weight: torch.dtype) -> torch.dtype:
    """Return the type in which kernels compute for a weight of this type."""
    return torch.promote_types(weight, torch.float32)


class WeightEntry(NamedTuple):
    """A parameter together with its entry in `optimizer.state`."""

    param: torch.Tensor
    state: dict[str, Any]

    def live_state(self) -> dict[str, Any]:
        """Return the state, after dropping correction bits that a cast of the model has made meaningless."""
        if self.param.dtype != torch.bfloat16:
            self.state.pop("correction", None)
        return self.state


def without(entries: Sequence[WeightEntry], others: Sequence[WeightEntry]) -> list[WeightEntry]:
    excluded = {id(entry.param) for entry in others}
    return [entry for entry in entries if id(entry.param) not in excluded]
