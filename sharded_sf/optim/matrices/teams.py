"""Which ranks hold a matrix between them, and which hold copies of the same piece."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from sharded_sf.engines.base import Shard
from sharded_sf.pieces import Piece
from sharded_sf.ranks import Ranks, default_timeout


@dataclass(eq=False)
class Team:
    """The ranks that share the work on some matrices, as a grid, seen from one rank.

    A row is one replica: its ranks hold each matrix once between them. The ranks of a column hold the same pieces.
    """

    pieces: dict[str, list[Piece]] = field(default_factory=dict)  # for each matrix, what each column holds of it
    rows: int = 1
    columns: int = 1
    row: int = 0
    column: int = 0
    row_group: Any = None
    column_group: Any = None


class _Holding(NamedTuple):
    """How a rank holds a matrix. Matrices of one shape mostly share this, so ranks have little to exchange."""

    piece: Piece  # with no name
    replica: int
    replicas_agree: bool


# For each lot of matrices that some ranks hold alike: how each of those ranks holds them.
_Holdings = dict[tuple[str, ...], dict[int, _Holding]]


def form_teams(held: Mapping[str, tuple[Shard, Piece]], *, alone: bool) -> dict[str, Team]:
    """Return the team of each matrix, from this rank's pieces. Unless it works `alone`, every rank must call this."""
    if alone or dist.get_world_size() == 1:
        return dict.fromkeys(held, Team({name: [piece] for name, (_, piece) in held.items()}))
    teams: dict[str, Team] = {}
    teams_by_grid: dict[Any, Team] = {}
    for names, holdings in _holdings_by_rank(held):
        rows = defaultdict(list)
        for rank, holding in enumerate(holdings):
            rows[holding.replica].append(rank)
        grid = tuple(tuple(rows[replica]) for replica in sorted(rows))
        pieces = [[holdings[rank].piece for rank in row] for row in grid]
        shares_work = all(each.replicas_agree for each in holdings) and pieces.count(pieces[0]) == len(pieces)
        if (grid, shares_work) not in teams_by_grid:
            teams_by_grid[grid, shares_work] = _team_on(grid, shares_work)
        team = teams_by_grid[grid, shares_work]
        own_row = next(of_row for row, of_row in zip(grid, pieces, strict=True) if dist.get_rank() in row)
        team.pieces |= dict.fromkeys(names, own_row)
        teams |= dict.fromkeys(names, team)
    return teams


def _holdings_by_rank(held: Mapping[str, tuple[Shard, Piece]]) -> Iterator[tuple[list[str], list[_Holding]]]:
    """Yield matrices that every rank holds alike, with how each rank does. All ranks get them in the same order."""
    ranks, own = Ranks(), defaultdict(list)
    for name, (shard, piece) in sorted(held.items()):
        own[_Holding(piece.renamed(""), shard.replica, shard.replicas_agree)].append(name)
    everyones = ranks.all_reduce({tuple(names): {ranks.rank: holding} for holding, names in own.items()}, _merged)
    lots_of_name, names_in_lots = defaultdict(list), defaultdict(list)
    for number, lot in enumerate(everyones):
        for name in lot:
            lots_of_name[name].append(number)
    for name, numbers in lots_of_name.items():
        names_in_lots[tuple(numbers)].append(name)
    holdings = list(everyones.values())
    for lots, names in names_in_lots.items():
        by_rank = {rank: holding for number in lots for rank, holding in holdings[number].items()}
        if len(by_rank) < ranks.size:
            raise NotImplementedError("Muon needs the same weights on every rank, so it does not support pipelines")
        yield names, [by_rank[rank] for rank in range(ranks.size)]


def _merged(ours: _Holdings, theirs: _Holdings) -> _Holdings:
    for lot, by_rank in theirs.items():
        ours.setdefault(lot, {}).update(by_rank)
    return ours


def _team_on(grid: tuple[tuple[int, ...], ...], shares_work: bool) -> Team:
    """Form this rank's team from how each rank holds a matrix.

    Replicas whose gradients may differ do not share work: each row is then a team by itself.
    """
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
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups], default_timeout())[0]
