"""Which ranks hold a matrix between them, and which hold copies of the same piece."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from sharded_sf.engines.base import Shard
from sharded_sf.pieces import Piece


@dataclass(eq=False)
class Team:
    """The ranks that share the work on some matrices, as a grid, seen from one rank.

    A row is one replica: its ranks hold each matrix once between them. The ranks of a column hold the same pieces.
    """

    pieces: dict[str, list[Piece]] = field(default_factory=dict)  # for each matrix, what each column holds
    rows: int = 1
    columns: int = 1
    row: int = 0
    column: int = 0
    row_group: Any = None
    column_group: Any = None


def form_teams(held: Mapping[str, tuple[Shard, Piece]], *, alone: bool) -> dict[str, Team]:
    """The team of each matrix, from this rank's pieces. Unless it works `alone`, every rank must call this."""
    if alone or dist.get_world_size() == 1:
        return dict.fromkeys(held, Team({name: [piece] for name, (_, piece) in held.items()}))
    views: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(views, {name: (s.replica, s.replicas_agree, piece) for name, (s, piece) in held.items()})
    if any(view.keys() != held.keys() for view in views):
        raise NotImplementedError("Muon needs the same weights on every rank, so it does not support pipelines")
    names_by_grid = defaultdict(list)
    for name in sorted(held):
        rows = defaultdict(list)
        for rank, view in enumerate(views):
            rows[view[name][0]].append(rank)
        grid = tuple(tuple(rows[replica]) for replica in sorted(rows))
        pieces = [[view[name][2] for view in map(views.__getitem__, row)] for row in grid]
        shares_work = all(view[name][1] for view in views) and pieces.count(pieces[0]) == len(pieces)
        names_by_grid[grid, shares_work].append(name)
    teams: dict[str, Team] = {}
    for (grid, shares_work), names in names_by_grid.items():
        team = _team_on(grid, shares_work)
        own_row = next(row for row in grid if dist.get_rank() in row)
        team.pieces = {name: [views[rank][name][2] for rank in own_row] for name in names}
        teams |= dict.fromkeys(names, team)
    return teams


def _team_on(grid: tuple[tuple[int, ...], ...], shares_work: bool) -> Team:
    """Replicas whose gradients may differ do not share work: each row is then a team by itself."""
    row = next(number for number, ranks in enumerate(grid) if dist.get_rank() in ranks)
    team = Team(columns=len(grid[row]), column=grid[row].index(dist.get_rank()), row_group=_own_group(grid))
    if shares_work:
        columns = tuple(zip(*grid, strict=True))
        team.rows, team.column_group = len(grid), _own_group(columns)
        team.row = sorted(columns[team.column]).index(dist.get_rank())  # a process group orders its ranks
    return team


def _own_group(groups: tuple[tuple[int, ...], ...]) -> Any:
    if len(groups) == 1 or all(len(ranks) == 1 for ranks in groups):
        return None  # all the ranks, or a group that is never used
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups])[0]
