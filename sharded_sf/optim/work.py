"""Lines up the tensors of one step.

This runs for every tensor at every step, and on a GPU it takes longer than the kernel does on small ones.
Hence the columns, and `map` in place of loops.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from sharded_sf.optim.entries import all_local

_GRAD, _DTYPE, _LAYOUT = attrgetter("grad"), attrgetter("dtype"), attrgetter("layout")


@dataclass
class Cohort:
    """State entries that share a group and counters, and so the coefficients of their step."""

    group: dict[str, Any]
    counters: tuple[Any, ...]
    states: list[dict[str, Any]]


@dataclass
class Work:
    """Parameters with the same slots: one launch for each device and type among them."""

    params: list[torch.Tensor] = field(default_factory=list)
    columns: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    cohorts: list[Cohort] = field(default_factory=list)
    cohort_of: list[int] = field(default_factory=list)

    def add(
        self,
        group: dict[str, Any],
        params: list[torch.Tensor],
        columns: Mapping[str, list[torch.Tensor]],
        states: list[dict[str, Any]],
        counter_names: tuple[str, ...],
    ) -> None:
        self.params += params
        for name, column in columns.items():
            self.columns.setdefault(name, []).extend(all_local(column))
        counters = list(zip(*[map(itemgetter(name), states) for name in counter_names], strict=True))
        if counters.count(counters[0]) == len(counters):
            self.cohort_of += [len(self.cohorts)] * len(params)
            self.cohorts.append(Cohort(group, counters[0], states))
            return
        index = {values: len(self.cohorts) + i for i, values in enumerate(dict.fromkeys(counters))}
        self.cohorts += [Cohort(group, values, []) for values in index]
        for values, state in zip(counters, states, strict=True):
            self.cohort_of.append(index[values])
            self.cohorts[index[values]].states.append(state)


def with_gradients(group: dict[str, Any]) -> dict[torch.dtype, list[torch.Tensor]]:
    """The group's parameters that have a gradient, by type."""
    params = [param for param in group["params"] if param.grad is not None]
    dtypes = dict.fromkeys(map(_DTYPE, params))
    return {dtype: params if len(dtypes) == 1 else [p for p in params if p.dtype == dtype] for dtype in dtypes}


def dense_gradients(params: list[torch.Tensor], group: dict[str, Any]) -> list[torch.Tensor]:
    grads = list(map(_GRAD, params))
    if set(map(_LAYOUT, grads)) != {torch.strided}:
        sparse = next(param for param, grad in zip(params, grads, strict=True) if grad.layout != torch.strided)
        raise TypeError(f"{describe(sparse, group)} has a sparse gradient; only dense ones are supported")
    if DTensor in set(map(type, grads)):
        # Tensor parallelism can leave a gradient as partial sums, which torch's operators would add up.
        grads = [
            grad.redistribute(placements=param.placements)
            if isinstance(param, DTensor) and grad.placements != param.placements
            else grad
            for param, grad in zip(params, grads, strict=True)
        ]
    return grads


def describe(param: torch.Tensor, group: dict[str, Any]) -> str:
    index = next(i for i, other in enumerate(group["params"]) if other is param)
    names = group.get("param_names", ())
    name = repr(names[index]) if len(names) == len(group["params"]) else f"{index} of its group"
    return f"parameter {name} (shape {tuple(param.shape)})"
