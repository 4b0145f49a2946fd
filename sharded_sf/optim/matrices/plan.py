"""Gives each matrix one owner, and cuts the work into rounds. Every rank works out the same plan by itself."""

import heapq
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sharded_sf.optim.matrices.polar import multiplications
from sharded_sf.optim.matrices.roles import MatrixStack

BUCKET = 1 << 24  # the elements that one rank orthogonalises in a round, unless a single matrix has more


class MatrixJob(NamedTuple):
    """Some of the matrices in one weight: all of them, unless it is a large stack of experts."""

    name: str
    first: int
    stack: MatrixStack

    @property
    def span(self) -> tuple[int, int]:
        """The job's flat range in the whole weight."""
        size = self.stack.rows * self.stack.columns
        return self.first * size, (self.first + self.stack.depth) * size

    @property
    def numel(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def cost(self) -> int:
        return self.stack.depth * multiplications(self.stack.rows, self.stack.columns)


Round = list[list[MatrixJob]]  # each owner's jobs, with equal shapes side by side


def plan_rounds(stacks: Mapping[str, MatrixStack], owners: int) -> list[Round]:
    """Return the jobs of each owner in each round.

    The dearest job goes first, always to the owner with the least work so far.
    """
    jobs = sorted(_jobs(stacks, owners), key=lambda job: (-job.cost, job.stack, job.name, job.first))
    loads = [(0, owner) for owner in range(owners)]
    queues: list[list[MatrixJob]] = [[] for _ in loads]
    for job in jobs:
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + job.cost, owner))
        queues[owner].append(job)
    rounds: list[Round] = []
    for owner, queue in enumerate(queues):
        number, filled = 0, 0
        for job in sorted(queue, key=lambda job: job.stack[1:]):
            if filled and filled + job.numel > BUCKET:
                number, filled = number + 1, 0
            if number == len(rounds):
                rounds.append([[] for _ in queues])
            rounds[number][owner].append(job)
            filled += job.numel
    return rounds


def _jobs(stacks: Mapping[str, MatrixStack], owners: int) -> Iterable[MatrixJob]:
    for name, (depth, rows, columns) in stacks.items():
        most = max(1, min(BUCKET // (rows * columns), -(-depth // owners)))
        for first in range(0, depth, most):
            yield MatrixJob(name, first, MatrixStack(min(most, depth - first), rows, columns))
