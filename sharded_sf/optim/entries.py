"""A parameter with its state, as plain local tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

Tensors = dict[str, torch.Tensor]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that this rank holds, as a tensor that shares their memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    if not torch.is_grad_enabled():
        return tensor.to_local()
    with torch.no_grad():
        return tensor.to_local()


def new_slot(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Zeros with the parameter's layout: a DTensor for a DTensor, which is what users' own `dcp.save` needs."""
    return torch.zeros_like(param, dtype=dtype, requires_grad=False)


def real_dtype(weight: torch.dtype) -> torch.dtype:
    """The type of the arithmetic."""
    return torch.promote_types(weight, torch.float32)


class WeightEntry(NamedTuple):
    param: torch.Tensor
    state: dict[str, Any]

    def live_state(self) -> dict[str, Any]:
        """The state, once rid of correction bits that a cast of the model has made meaningless."""
        if self.param.dtype != torch.bfloat16:
            self.state.pop("correction", None)
        return self.state


def without(entries: Sequence[WeightEntry], others: Sequence[WeightEntry]) -> list[WeightEntry]:
    excluded = {id(entry.param) for entry in others}
    return [entry for entry in entries if id(entry.param) not in excluded]
