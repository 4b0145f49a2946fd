"""Lines up the tensors of one step.

This runs for every tensor at every step, and on a GPU it takes longer than the kernel does on small ones.
Hence the columns, and `map` in place of loops.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from sharded_sf.optim.entries import local

_GRAD, _DTYPE, _LAYOUT = attrgetter("grad"), attrgetter("dtype"), attrgetter("layout")


@dataclass
class Cohort:
    """State entries that share a group and counters, and so the coefficients of their step."""

    group: dict[str, Any]
    states: list[dict[str, Any]]

    def __getitem__(self, counter: str) -> Any:
        return self.states[0][counter]

    def set_counters(self, counters: Mapping[str, Any]) -> None:
        for state in self.states:
            state.update(counters)


@dataclass
class StepWork:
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
        distributed = DTensor in set(map(type, params))
        for name, column in columns.items():
            self.columns.setdefault(name, []).extend(map(local, column) if distributed else column)
        counters = list(map(itemgetter(*counter_names), states))
        if counters.count(counters[0]) == len(counters):
            self.cohort_of += [len(self.cohorts)] * len(params)
            self.cohorts.append(Cohort(group, states))
            return
        index = {values: len(self.cohorts) + i for i, values in enumerate(dict.fromkeys(counters))}
        self.cohorts += [Cohort(group, []) for _ in index]
        for values, state in zip(counters, states, strict=True):
            self.cohort_of.append(index[values])
            self.cohorts[index[values]].states.append(state)


def with_gradients(group: dict[str, Any]) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
    """Give the group's parameters that have a gradient, with those gradients, one type of parameter at a time."""
    params, grads = group["params"], list(map(_GRAD, group["params"]))
    kinds = set(map(type, grads))
    if NoneType in kinds:
        params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
        grads = [grad for grad in grads if grad is not None]
    if set(map(_LAYOUT, grads)) - {torch.strided}:
        sparse = next(param for param, grad in zip(params, grads, strict=True) if grad.layout != torch.strided)
        raise TypeError(f"{describe(sparse, group)} has a sparse gradient; only dense ones are supported")
    if DTensor in kinds:
        grads = list(map(_placed_like, grads, params))
    dtypes = dict.fromkeys(map(_DTYPE, params))
    if len(dtypes) == 1:
        yield params, grads
        return
    for dtype in dtypes:
        chosen = [param.dtype == dtype for param in params]
        yield list(compress(params, chosen)), list(compress(grads, chosen))


def _placed_like(grad: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """Return the gradient with its parameter's placements.

    Tensor parallelism can leave a gradient as partial sums, which torch's own operators would add up.
    """
    if isinstance(grad, DTensor) and isinstance(param, DTensor) and grad.placements != param.placements:
        return grad.redistribute(placements=param.placements)
    return grad


def describe(param: torch.Tensor, group: dict[str, Any]) -> str:
    index = next(i for i, other in enumerate(group["params"]) if other is param)
    names = group.get("param_names", ())
    name = repr(names[index]) if len(names) == len(group["params"]) else f"{index} of its group"
    return f"parameter {name} (shape {tuple(param.shape)})"
