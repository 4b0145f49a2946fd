"""Where the matrices, and the weights that take Adam's direction, lie in the tensors that an optimizer steps."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from sharded_sf.engines.base import Shard, Span
from sharded_sf.optim.matrices.exchange import Exchange
from sharded_sf.optim.matrices.roles import MatrixStack, Roles
from sharded_sf.optim.matrices.teams import Team, form_teams
from sharded_sf.pieces import Piece


class WeightPlace(NamedTuple):
    """A weight's piece on this rank, in the tensor that holds it."""

    shard: Shard
    span: Span
    stack: MatrixStack | None  # None if it takes Adam's direction
    adam_offset: int  # where it starts in the slot that only such weights have


class MatrixLayout:
    """Where each matrix and each other weight lies, with the plans for exchanging the matrices.

    It holds no optimizer, and so keeps none alive.

    Attributes:
        stepped: the tensors that have taken a step in their roles. A later layout keeps those roles, because a
            matrix's momentum lies where another weight keeps its second moment.
        guessed: the weights that have a matrix's shape, but whose module is unknown. One may be an output layer.
    """

    def __init__(self, optimizer: Any, earlier: "MatrixLayout | None") -> None:
        self.key = self.key_of(optimizer)
        engine = optimizer.engine
        shards = list(optimizer.attachment.shards.values()) if engine else _bare_shards(optimizer)
        self._alone = not (engine and (engine.sharded or any(shard.replicas_agree for shard in shards)))
        # ZeRO's partitions mix both kinds of weight. FSDP1's do too, but it can save only state shaped like them.
        self.packs_adam_slot = bool(engine and engine.owns_groups and engine.sharded)
        roles = Roles(engine)
        self.places: dict[str, WeightPlace] = {}
        self.places_in: dict[torch.Tensor, list[WeightPlace]] = {}
        self.stepped: set[torch.Tensor] = set()
        self.guessed: list[WeightPlace] = []
        for shard in shards:
            wanted, packed = optimizer.param_groups[shard.group or 0].get("matrix"), 0
            stacks = [roles.stack_of(span.piece.name, span.piece.shape, wanted) for span in shard.spans]
            if earlier and shard.tensor in earlier.stepped and optimizer.state.get(shard.tensor, {}).get("step"):
                stacks = _roles_so_far(earlier.places_in[shard.tensor], stacks, is_chosen=wanted is not None)
                self.stepped.add(shard.tensor)
            for span, stack in zip(shard.spans, stacks, strict=True):
                self.places[span.piece.name] = WeightPlace(
                    shard, span, stack, packed if self.packs_adam_slot else span.offset
                )
                packed += 0 if stack else span.piece.numel
                if stack and wanted is None and shard.tensor not in self.stepped and roles.is_guess(span.piece.name):
                    self.guessed.append(self.places[span.piece.name])
            self.places_in[shard.tensor] = [self.places[span.piece.name] for span in shard.spans]
        self._exchanges: dict[tuple[str, ...], list[Exchange]] = {}

    @staticmethod
    def key_of(optimizer: Any) -> list[Any]:
        """Return what a layout depends on.

        That must change on all ranks at once, because making a layout takes a collective.
        """
        engine, groups = optimizer.engine, optimizer.param_groups
        if engine and engine.owns_groups:  # ZeRO shows one group at a time
            return [id(engine)]
        return [id(engine), *((group.get("matrix"), *map(id, group["params"])) for group in groups)]

    def exchanges(self, names: Iterable[str]) -> list[Exchange]:
        """Return the plans for the matrices that have gradients in this call of `step`."""
        key = tuple(sorted(names))
        if key not in self._exchanges:
            if len(self._exchanges) > 1024:  # with experts that come and go, the sets never repeat
                self._exchanges.clear()
            stacks: dict[Team, dict[str, Any]] = defaultdict(dict)
            for name in key:
                stacks[self._teams[name]][name] = self.places[name].stack
            self._exchanges[key] = [Exchange(of_team, team) for team, of_team in stacks.items()]
        return self._exchanges[key]

    @cached_property
    def _teams(self) -> dict[str, Team]:
        held = {name: (place.shard, place.span.piece) for name, place in self.places.items() if place.stack}
        return form_teams(held, alone=self._alone)


def _roles_so_far(
    places: list[WeightPlace], new: list[MatrixStack | None], *, is_chosen: bool
) -> list[MatrixStack | None]:
    """Return the roles in which these weights have been trained. Raise if the user has chosen others."""
    for place, stack in zip(places, new, strict=True):
        if is_chosen and bool(stack) != bool(place.stack):
            raise RuntimeError(
                f"{place.span.piece.name} was {'' if place.stack else 'not '}trained as a matrix, so its group's "
                '"matrix" cannot change now. Change it back, or make a new optimizer'
            )
    return [place.stack for place in places]


def _bare_shards(optimizer: Any) -> list[Shard]:
    shards = []
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            name = group["param_names"][index] if "param_names" in group else f"group{number}.param{index}"
            shards.append(Shard(param, (Span(0, Piece.whole(name, tuple(param.shape)), param.dtype),), number))
    return shards
