"""Sends the pieces of each matrix to its owner, and the orthogonalised pieces back."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_sf.optim.matrices import polar
from sharded_sf.optim.matrices.plan import MatrixJob, Round, plan_rounds
from sharded_sf.optim.matrices.roles import MatrixStack
from sharded_sf.optim.matrices.teams import Team
from sharded_sf.pieces import Piece
from sharded_sf.rules import muon

WIRE_DTYPE = torch.bfloat16


class Parcel(NamedTuple):
    """This rank's part of a job: `numel` elements from `start` in its piece of a weight, at `place` in the buffer."""

    name: str
    start: int
    numel: int
    place: int


# Runs a kernel over some parcels, given each one's stretch of the buffer.
Kernel = Callable[[list[Parcel], list[torch.Tensor]], None]


class Exchange:
    """The plan for some matrices of one team. Its ranks must all `run` it together."""

    def __init__(self, stacks: Mapping[str, MatrixStack], team: Team) -> None:
        self.rounds = [_RoundTrip(jobs, team) for jobs in plan_rounds(stacks, team.rows * team.columns)]

    def run(self, device: torch.device, fill: Kernel, apply: Kernel) -> None:
        """Orthogonalise the matrices. `fill` writes this rank's pieces of them, and `apply` reads the same pieces of u.

        While one round is orthogonalised, the next is on its way to the owners, and the last on its way back.
        """
        under_way: list[Iterator[None]] = []
        waiting = [trip.stages(device, fill, apply) for trip in reversed(self.rounds)]
        while waiting or under_way:
            under_way = [*waiting[-1:], *under_way]
            del waiting[-1:]
            under_way = [stages for stages in under_way if next(stages, "done") is None]


class _RoundTrip:
    """One round of an exchange.

    Its buffer has an equal stretch for each row of the team, which holds the parcels for each owner.
    """

    def __init__(self, jobs_by_owner: Round, team: Team) -> None:
        self.team = team
        rows = [jobs_by_owner[row * team.columns : (row + 1) * team.columns] for row in range(team.rows)]
        own_parts = [[[self._part(job, team.column) for job in jobs] for jobs in row] for row in rows]
        self.stretch = max(sum(part.numel for parts in row for part in parts) for row in own_parts)
        self.parcels = []
        for number, row in enumerate(own_parts):
            place = number * self.stretch
            for part in (part for parts in row for part in parts if part.numel):
                start = part.start - team.pieces[part.name][team.column].start
                self.parcels.append(Parcel(part.name, start, part.numel, place))
                place += part.numel
        self.sent = [sum(part.numel for part in parts) for parts in own_parts[team.row]]
        self.jobs = rows[team.row][team.column]
        self.arrivals = [[self._part(job, column) for job in self.jobs] for column in range(team.columns)]
        self.received = [sum(part.numel for part in parts) for parts in self.arrivals]

    def _part(self, job: MatrixJob, column: int) -> Piece:
        piece = self.team.pieces[job.name][column]
        return piece.part(*map(piece.count_before, job.span)).renamed(job.name)

    def stages(self, device: torch.device, fill: Kernel, apply: Kernel) -> Iterator[None]:
        """Run the round as a generator, which yields wherever it has started a transfer that other work can hide."""
        team = self.team
        buffer = torch.empty(team.rows * self.stretch, dtype=WIRE_DTYPE, device=device)
        fill(self.parcels, self._stretches(buffer))
        buffer = buffer.to(_working_device(device))
        own_row = buffer[team.row * self.stretch : (team.row + 1) * self.stretch]
        outgoing, transfer = own_row[: sum(self.sent)], None
        if team.columns == 1:
            self._orthogonalise(outgoing)
        else:
            incoming = buffer.new_empty(sum(self.received))
            transfer = self._all_to_all(incoming, outgoing, self.received, self.sent)
            yield
            transfer.wait()
            self._orthogonalise_arrivals(incoming)
            transfer = self._all_to_all(outgoing, incoming, self.sent, self.received)
        if team.rows > 1:
            if transfer:
                transfer.wait()
            transfer = dist.all_gather_into_tensor(buffer, own_row.clone(), group=team.column_group, async_op=True)
        if transfer:
            yield
            transfer.wait()
        apply(self.parcels, self._stretches(buffer.to(device)))

    def _stretches(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        return [buffer[place : place + numel] for _, _, numel, place in self.parcels]

    def _all_to_all(self, output: torch.Tensor, source: torch.Tensor, taken: list[int], given: list[int]) -> Any:
        return dist.all_to_all_single(output, source, taken, given, group=self.team.row_group, async_op=True)

    def _orthogonalise_arrivals(self, incoming: torch.Tensor) -> None:
        """Orthogonalise, in place, the matrices whose pieces have arrived sender after sender."""
        whole = incoming.new_empty(len(incoming))
        by_job = whole.split([job.numel for job in self.jobs])
        windows = [
            window
            for parts in self.arrivals
            for job, part, matrices in zip(self.jobs, parts, by_job, strict=True)
            for window in _windows(matrices, job, part)
        ]
        pairs = list(zip(windows, incoming.split([window.numel() for window in windows]), strict=True))
        for window, flat in pairs:
            window.copy_(flat.view_as(window))
        self._orthogonalise(whole)
        for window, flat in pairs:
            flat.view_as(window).copy_(window)

    def _orthogonalise(self, whole: torch.Tensor) -> None:
        """Orthogonalise this rank's jobs in place, as they lie one after another.

        Matrices of one shape are one batch.
        """
        done = 0
        for (rows, columns), jobs in groupby(self.jobs, key=lambda job: job.stack[1:]):
            numel = sum(job.numel for job in jobs)
            polar.orthogonalise_(whole[done : done + numel].view(-1, rows, columns), muon.scale(rows, columns))
            done += numel


def _windows(matrices: torch.Tensor, job: MatrixJob, part: Piece) -> Iterator[torch.Tensor]:
    """Yield views of a job's flat matrices that hold the elements of `part`, in its order."""
    first = job.span[0]
    if not part.numel:
        return
    if (flat := part.simplified()).is_flat:
        yield matrices[flat.start - first : flat.stop - first]
        return
    box, skipped = matrices.view(-1, *part.shape[1:]), first // prod(part.shape[1:])
    for offset, size, _ in part.blocks():
        corner = (offset[0] - skipped, *offset[1:])
        yield box[tuple(slice(at, at + extent) for at, extent in zip(corner, size, strict=True))]


def _working_device(state_device: torch.device) -> torch.device:
    """Return the device on which matrices are sent and multiplied.

    Offloaded state is on the host, which NCCL cannot send from, and which is slow to multiply.
    """
    if state_device.type == "cpu" and dist.is_initialized() and "nccl" in dist.get_backend():
        return torch.device("cuda", torch.cuda.current_device())
    return state_device
