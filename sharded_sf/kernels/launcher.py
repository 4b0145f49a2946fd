"""Keeps plans between launches, because planning costs more than a step on small tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from sharded_sf.kernels.batch import Columns, KernelBatch, Scalars, addresses_of
from sharded_sf.kernels.element import Function
from sharded_sf.kernels.table import ElementRun

_MOST_PLANS = 1024


class _CachedBatch(NamedTuple):
    batch: KernelBatch
    addresses: dict[str, list[int]]
    same_layouts: Callable[..., bool]


class Launcher:
    """Runs functions over columns of tensors.

    A plan is kept while the tensors stay where they were. Only "grad" and "sent" may move. Only "grad" and "weight",
    which users can replace or reshape in place, have their layouts checked at every launch.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, _CachedBatch] = {}
        self.gate: torch.Tensor | None = None  # see `Batch.launch`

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
        runs: Callable[[], Sequence[Sequence[ElementRun]]] | None = None,
        factors: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Run a function over the columns, as a `KernelBatch`. `runs` is called only when a new plan is needed."""
        batch, moving = self._plan(function, columns, runs)
        return batch.totals(batch.launch(columns, scalars, scalar_sets, factors, moving, self.gate))

    def find(self, function: Function, columns: Columns, scalars: Sequence[Scalars], sets: Sequence[int]) -> list[int]:
        """Run a function whose totals are counts, and return the jobs whose count is not zero. Mostly none is."""
        batch, moving = self._plan(function, columns, None)
        sums = batch.launch(columns, scalars, sets, None, moving)
        totals = batch.totals(sums) if any(part.blocks.any() for part in sums) else None
        return [] if totals is None else totals.nonzero().flatten().tolist()

    def _plan(
        self, function: Function, columns: Columns, runs: Callable[[], Sequence[Sequence[ElementRun]]] | None
    ) -> tuple[KernelBatch, dict[str, list[int]]]:
        """The batch for a launch that is about to happen, and the addresses that may have moved since its last."""
        if next(iter(columns.values()))[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("step() cannot be captured in a CUDA graph, because its counters are on the host")
        addresses = addresses_of(columns)
        moving: dict[str, list[int]] = {name: addresses.pop(name) for name in ("grad", "sent") if name in addresses}
        exposed = [*columns.get("weight", ()), *columns.get("grad", ())]
        key = (function, *columns, *(column[0] for column in addresses.values()), 0 if addresses else len(exposed))
        plan = self._plans.get(key)
        if plan is None or plan.addresses != addresses or not plan.same_layouts(*exposed):
            if len(self._plans) >= _MOST_PLANS:
                self.forget()
            plan = self._plans[key] = _CachedBatch(
                KernelBatch(function, columns, runs and runs()), addresses, _layout_check(exposed)
            )
        if "weight" in plan.batch.written:
            torch.autograd.graph.increment_version(columns["weight"])  # autograd cannot see a kernel's stores
        return plan.batch, moving


def _layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a function that tells whether its arguments have the types, devices, shapes and strides of `tensors`."""
    try:
        from torch._C._dynamo.guards import TensorGuards  # private, but five times as fast as Python

        check = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if check(*tensors):
            return check
    except (ImportError, AttributeError, TypeError):
        pass
    layouts = _layouts(tensors)
    return lambda *others: _layouts(others) == layouts


def _layouts(tensors: Sequence[torch.Tensor]) -> list[Hashable]:
    return [(tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors]
