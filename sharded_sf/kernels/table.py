"""The table of addresses that lets one launch cover many tensors, on a GPU or a CPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from sharded_sf.kernels.trace import Program

# A row describes one run of elements. The scalars follow the last row, eight bytes each.
NUMEL, FIRST_BLOCK, POSITION, SCALARS, ADDRESSES = range(5)


class ElementRun(NamedTuple):
    """Consecutive elements of a tensor, and the index of the first in its parameter."""

    offset: int
    numel: int
    position: int


class AddressTable:
    """Rows for some jobs, cut into blocks that threads can take in any order."""

    def __init__(
        self, program: Program, runs: Sequence[tuple[int, ElementRun]], block: int, device: torch.device
    ) -> None:
        self.program, self.device = program, device
        self.width = ADDRESSES + len(program.operands)
        self.jobs = np.array([job for job, _ in runs])
        offsets, numels, positions = np.array([run for _, run in runs], dtype=np.int64).T
        itemsizes = np.array([np.dtype(dtype).itemsize for _, dtype in program.operands])
        self.byte_offsets = offsets[:, None] * itemsizes
        blocks = -(-numels // block)
        self.numel, self.blocks = int(numels.sum()), int(blocks.sum())
        self.rows = np.zeros((len(runs), self.width), dtype=np.int64)
        self.rows[:, NUMEL] = numels
        self.rows[:, FIRST_BLOCK] = blocks.cumsum() - blocks
        self.rows[:, POSITION] = positions
        self._addresses: dict[str, list[int]] = {}
        self._scalar_sets: Sequence[int] = ()
        self.block_counts = upload(blocks, device)
        self.row_of_block = upload(np.repeat(np.arange(len(runs), dtype=np.int32), blocks), device)

    def point_at(self, addresses: Mapping[str, list[int]]) -> None:
        """Set the addresses of some operands, given one for each job."""
        for column, (name, _) in enumerate(self.program.operands):
            if name in addresses and addresses[name] != self._addresses.get(name):
                self._addresses[name] = addresses[name]
                self.rows[:, ADDRESSES + column] = np.array(addresses[name])[self.jobs] + self.byte_offsets[:, column]

    def words(self, scalars: bytes, scalar_sets: Sequence[int]) -> np.ndarray:
        """Return what a launch reads, given the index of each job's set of scalars."""
        if scalar_sets != self._scalar_sets:
            self._scalar_sets = scalar_sets
            self.rows[:, SCALARS] = self.rows.size + np.array(scalar_sets)[self.jobs] * len(self.program.scalars)
        return np.concatenate([self.rows.ravel(), np.frombuffer(scalars, dtype=np.int64)])

    def sum_blocks(self, partial: torch.Tensor) -> torch.Tensor:
        """Return a total for each row, added in a fixed order, which atomics would not give."""
        return torch.segment_reduce(partial.double(), "sum", lengths=self.block_counts, unsafe=True)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
