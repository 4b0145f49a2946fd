"""Sorts tensors into as few launches as their devices, types and layouts allow."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

from sharded_sf.kernels import eager
from sharded_sf.kernels.element import Function, trace
from sharded_sf.kernels.ranges import read_range, write_range
from sharded_sf.kernels.table import AddressTable, ElementRun, upload
from sharded_sf.kernels.trace import Program
from sharded_sf.kernels.trial import passes_trial

# A name for each operand, and its tensor in each job. The work is done where the first operand is.
Columns = Mapping[str, Sequence[torch.Tensor]]
Scalars = Mapping[str, float]

# Elements at a time, for a job that a table cannot describe: what fits a cache, or what keeps a GPU's bus busy.
CHUNK, GPU_CHUNK = 1 << 18, 1 << 22


@cache
def backend(device: torch.device) -> ModuleType | None:
    """Return the compiled backend for a device. Without one, eager torch does the work."""
    if device.type == "cpu":
        module = import_module("sharded_sf.kernels.cpu")
        return module if module.USABLE else None
    if device.type == "cuda" and find_spec("triton"):
        return import_module("sharded_sf.kernels.gpu")
    return None


_eager_only = ContextVar("eager_only", default=False)


@contextmanager
def eager_only() -> Iterator[None]:
    """Inside this block, new plans use plain torch operations. That makes a reference for the compiled kernels."""
    token = _eager_only.set(True)
    try:
        yield
    finally:
        _eager_only.reset(token)


class PartialSums(NamedTuple):
    """What one launch has summed: a number for each block of a table, or one number for a run done in chunks."""

    runs: torch.Tensor
    blocks: torch.Tensor
    table: AddressTable | None = None


class KernelBatch:
    """A plan to run `function` over jobs, good while their tensors keep their layouts. It keeps none alive.

    `runs` cuts each job into the parts that matter, in row-major order; by default a job is one run.
    Factors and totals have an element for each run, job after job.
    """

    def __init__(
        self, function: Function, columns: Columns, runs: Sequence[Sequence[ElementRun]] | None = None
    ) -> None:
        self.function, self.device = function, next(iter(columns.values()))[0].device
        self.run_count = 0
        self.chunked: list[tuple[Program, int, int, ElementRun]] = []
        shared = defaultdict(list)
        names = tuple(columns)
        for job, tensors in enumerate(zip(*columns.values(), strict=True)):
            first = tensors[0]
            for name, tensor in zip(names, tensors, strict=True):
                if tensor.shape != first.shape:
                    raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {names[0]} has {tuple(first.shape)}")
            program = trace(function, names, tuple(tensor.dtype for tensor in tensors))
            self.has_total, self.written = program.has_total, program.written
            direct = _can_run_compiled(program, tensors)
            for run in runs[job] if runs else [ElementRun(0, first.numel(), 0)]:
                if run.numel and direct and (run.numel == first.numel() or first.is_contiguous()):
                    shared[program.name, first.device].append((program, job, self.run_count, run))
                elif run.numel:
                    self.chunked.append((program, job, self.run_count, run))
                self.run_count += 1
        self.tables = [_table(members, device) for (_, device), members in shared.items()]
        for table, _, _ in self.tables:
            table.point_at(addresses_of(columns))

    def launch(
        self,
        columns: Columns,
        scalars: Sequence[Scalars],
        scalar_sets: Sequence[int] | None = None,
        factors: torch.Tensor | None = None,
        moved: Mapping[str, list[int]] | None = None,
        gate: torch.Tensor | None = None,
    ) -> list[PartialSums]:
        """Run the function over all the jobs, and return partial sums.

        Job i takes `scalars[scalar_sets[i]]`. `totals` adds up what this returns.

        `moved` has the addresses of any columns that may not be where they were at the last launch. If the boolean
        `gate` is false, nothing is written. A GPU's tables look at it on the device, so the host does not wait for it.
        """
        sets = scalar_sets or [0] * len(next(iter(columns.values())))
        sums = []
        for table, runs, module in self.tables:
            program = table.program
            real = getattr(torch, program.real)
            partial = torch.empty(table.blocks * program.has_total, dtype=real, device=table.device)
            own_factors = partial if factors is None else factors.to(table.device, real)[runs]
            table.point_at(moved or {})
            words = table.words(b"".join(map(program.pack, scalars)), sets)
            module.launch(table, words, own_factors, partial, gate)
            if program.has_total:
                sums.append(PartialSums(runs, partial, table))
        for program, job, index, run in self.chunked if self.chunked and (gate is None or gate) else ():
            operands = {name: column[job] for name, column in columns.items()}
            factor = None if factors is None else factors[index : index + 1]
            total = self._run_in_chunks(program, operands, run, scalars[sets[job]], factor)
            if total is not None:
                sums.append(PartialSums(upload(np.array([index]), total.device), total))
        return sums

    def totals(self, sums: list[PartialSums]) -> torch.Tensor | None:
        """Return the total of each run, if the function has totals."""
        if not self.has_total:
            return None
        totals = torch.zeros(self.run_count, dtype=torch.float64 if backend(self.device) else None, device=self.device)
        for runs, blocks, table in sums:
            totals[runs.to(self.device)] = (table.sum_blocks(blocks) if table else blocks).to(totals)
        return totals

    def _run_in_chunks(
        self,
        program: Program,
        operands: dict[str, torch.Tensor],
        run: ElementRun,
        scalars: Scalars,
        factor: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """Bring a chunk at a time into flat tensors on one device."""
        device = next(iter(operands.values())).device
        totals = []
        most = GPU_CHUNK if device.type == "cuda" and backend(device) else CHUNK
        for done in range(0, run.numel, most):
            start, numel = run.offset + done, min(most, run.numel - done)
            chunk = {
                name: read_range(tensor.detach(), start, start + numel).to(device).contiguous()
                if name in program.read or tensor.device == device
                else torch.empty(numel, dtype=tensor.dtype, device=device)
                for name, tensor in operands.items()
            }
            if _can_run_compiled(program, list(chunk.values())):
                columns = {name: [tensor] for name, tensor in chunk.items()}
                batch = KernelBatch(self.function, columns, [[ElementRun(0, numel, run.position + done)]])
                total = batch.totals(batch.launch(columns, [scalars], factors=factor))
            else:
                total = eager.run(program, list(chunk.values()), run.position + done, scalars, factor)
            totals += [] if total is None else [total.view(1)]
            for name in program.written:
                if not operands[name].is_contiguous() or operands[name].device != device:
                    write_range(operands[name].detach(), start, chunk[name])
        return torch.cat(totals).sum(0, keepdim=True) if totals else None


def addresses_of(columns: Columns) -> dict[str, list[int]]:
    return {name: list(map(torch.Tensor.data_ptr, column)) for name, column in columns.items()}


def _table(
    members: list[tuple[Program, int, int, ElementRun]], device: torch.device
) -> tuple[AddressTable, torch.Tensor, ModuleType]:
    module = backend(device)
    assert module is not None
    table = AddressTable(members[0][0], [(job, run) for _, job, _, run in members], module.BLOCK, device)
    return table, upload(np.array([index for _, _, index, _ in members]), device), module


def _can_run_compiled(program: Program, tensors: Sequence[torch.Tensor]) -> bool:
    device = tensors[0].device
    module = None if _eager_only.get() else backend(device)
    if module is None or not _same_dense_layout(tensors):
        return False
    return passes_trial(module, program, [tensor.dtype for tensor in tensors], device)


def _same_dense_layout(tensors: Sequence[torch.Tensor]) -> bool:
    """Tell whether each fills one stretch of memory within the first's reach, with its elements in the same order."""
    first = tensors[0]
    if not all(_within_reach(tensor, first.device) and tensor.data_ptr() for tensor in tensors):
        return False
    if not first.is_contiguous():
        order = sorted(range(first.dim()), key=first.stride, reverse=True)
        tensors = [tensor.permute(order) for tensor in tensors]
    return all(tensor.is_contiguous() for tensor in tensors)


def _within_reach(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.device == device or (device.type == "cuda" and tensor.is_cpu and tensor.is_pinned())
