"""Keeps plans between launches, because planning costs more than a step on small tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards

from sharded_sf.kernels.batch import Batch, Columns, Scalars, addresses_of
from sharded_sf.kernels.element import Function
from sharded_sf.kernels.table import Run

_MOST_PLANS = 1024


class _Plan(NamedTuple):
    batch: Batch
    addresses: dict[str, list[int]]
    guards: Any  # checks types, devices, shapes and strides in C++, five times as fast as Python can


class Launcher:
    """Runs functions over columns of tensors.

    A plan is kept while the tensors stay where they were. Only "grad" may move, and only it and "weight",
    which users can replace or reshape in place, have their layouts checked at every launch.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, _Plan] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Launcher, ()

    def forget(self) -> None:
        self._plans.clear()

    def run(
        self,
        function: Function,
        columns: Columns,
        scalars: Sequence[Scalars],
        scalar_sets: Sequence[int] | None = None,
        *,
        runs: Callable[[], Sequence[Sequence[Run]]] | None = None,
        factors: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """See `Batch`. `runs` is called only when a new plan is needed."""
        addresses = addresses_of(columns)
        moving = {"grad": addresses.pop("grad")} if "grad" in addresses else {}
        exposed = [*columns.get("weight", ()), *columns.get("grad", ())]
        key = (function, *columns, *(column[0] for column in addresses.values()), 0 if addresses else len(exposed))
        plan = self._plans.get(key)
        if plan is None or plan.addresses != addresses or not plan.guards.check(*exposed):
            if len(self._plans) >= _MOST_PLANS:
                self.forget()
            guards = TensorGuards(*exposed, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            plan = self._plans[key] = _Plan(Batch(function, columns, runs and runs()), addresses, guards)
        totals = plan.batch.run(columns, scalars, scalar_sets, factors, moving)
        if "weight" in plan.batch.written:
            torch.autograd.graph.increment_version(columns["weight"])  # autograd cannot see a kernel's stores
        return totals
