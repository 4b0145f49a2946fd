"""Keeps plans between launches, because planning costs more than a step on small tensors."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch

from sharded_sf.kernels.batch import Batch, Columns, Scalars, addresses_of
from sharded_sf.kernels.element import Function
from sharded_sf.kernels.table import Run

_MOST_PLANS = 1024
_KIND = attrgetter("dtype", "nbytes", "is_cpu")


class Launcher:
    """Runs functions over columns of tensors.

    A plan is kept while the tensors stay where they were. Only "grad" may move, and only it and "weight",
    which users can replace or reshape in place, have their layouts checked at every launch.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[Any, Batch]] = {}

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
        layouts = [_layouts(columns[name]) for name in ("weight", "grad") if name in columns]
        fingerprint = ([column for name, column in addresses.items() if name != "grad"], layouts)
        key = (function, *columns, fingerprint[0][0][0] if fingerprint[0] else None)
        known, batch = self._plans.get(key, (None, None))
        if batch is None or known != fingerprint:
            if len(self._plans) >= _MOST_PLANS:
                self.forget()
            batch = Batch(function, columns, runs and runs())
            self._plans[key] = fingerprint, batch
        totals = batch.run(columns, scalars, scalar_sets, factors, addresses)
        if "weight" in batch.written:
            torch.autograd.graph.increment_version(columns["weight"])  # autograd cannot see a kernel's stores
        return totals


def _layouts(tensors: Sequence[torch.Tensor]) -> tuple[list[Any], list[Any] | None]:
    plain = all(map(torch.Tensor.is_contiguous, tensors))
    return list(map(_KIND, tensors)), None if plain else [(tensor.shape, tensor.stride()) for tensor in tensors]
