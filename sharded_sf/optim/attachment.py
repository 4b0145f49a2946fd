"""What an optimizer knows of the model that it trains, and of the engine under that model."""

from functools import cached_property
from typing import Any

import torch
from torch.nn import Module, ModuleList

from sharded_sf.engines import describe_engine
from sharded_sf.engines.accelerate import check_ranks_are_joined
from sharded_sf.engines.base import Engine, Shard


class Attachment:
    """The outermost modules known to hold the optimizer's weights, and one `Engine` for them all.

    There are several where training never calls the whole model, as under Lightning.
    """

    def __init__(self) -> None:
        self.models: list[Module] = []
        self.engine: Engine | None = None
        self.fused_step = True

    def add(self, model: Module, optimizer: Any) -> None:
        if not any(part is model for known in self.models for part in known.modules()):
            parts = set(map(id, model.modules()))
            self._describe([*(known for known in self.models if id(known) not in parts), model], optimizer)

    def refresh(self, optimizer: Any) -> None:
        """Describe the same models again, since FSDP2 shards them in place and groups can be added."""
        if self.engine and not self.engine.owns_groups:
            self._describe(self.models, optimizer)

    @cached_property
    def shards(self) -> dict[torch.Tensor, Shard]:
        """The engine's description of each stepped tensor.

        Worked out at first need, in a step. It can take a collective, which a forward pass must not.
        """
        return {shard.tensor: shard for shard in self.engine.shards()} if self.engine else {}

    def _describe(self, models: list[Module], optimizer: Any) -> None:
        engine = describe_engine(models[0] if len(models) == 1 else ModuleList(models), optimizer)
        if self.engine is None or type(engine) is not type(self.engine) or engine.module is not self.engine.module:
            check_ranks_are_joined()
            engine.adopt()
            engine.fuse_step(self.fused_step)
            self.engine = engine
        self.models = models
        vars(self).pop("shards", None)
