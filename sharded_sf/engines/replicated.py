"""One process, or DDP: every rank holds everything. The other engines say how they differ from this."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from sharded_sf.engines.base import Engine, Shard, Span
from sharded_sf.engines.names import TensorNames
from sharded_sf.pieces import Piece


def is_flattened(param: torch.Tensor) -> bool:
    """Tell whether FSDP1 has taken a weight over."""
    return hasattr(param, "_fsdp_flattened")


class Replicated(Engine):
    gradients_are_averaged = False  # over all ranks. Without DDP, each rank may be training a model of its own.

    def shards(self) -> list[Shard]:
        names = self.names().parameters
        stepped = [
            (param, index, f"optimizer.group{index}.param{place}")
            for index, group in enumerate(self.optimizer.param_groups)
            for place, param in enumerate(group["params"])
        ]
        return [replace(self.shard(param, names.get(param, other)), group=index) for param, index, other in stepped]

    def unstepped_shards(self) -> list[Shard]:
        names = self.names()
        stepped = {span.piece.name for shard in self.shards() for span in shard.spans}
        frozen = [self.shard(param, name) for param, name in names.parameters.items() if name not in stepped]
        return frozen + [replace(self.shard(buffer, name), replicas=1) for buffer, name in names.buffers.items()]

    def ties(self) -> dict[str, str]:
        return self.names().ties

    def check_unchanged(self) -> None:
        taken = (isinstance(param, DTensor) or is_flattened(param) for param in self.module.parameters())
        if not self.sharded and any(taken):
            raise RuntimeError(
                "the model was sharded after the optimizer had trained it, so its weights hold y, and the "
                "optimizer's state does not fit them. Shard first, then make the optimizer, then load a checkpoint."
            )

    def names(self) -> TensorNames:
        return TensorNames.of(self.module)

    def shard(self, tensor: torch.Tensor, name: str) -> Shard:
        """Return what this rank holds of one of the model's tensors."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        span = Span(0, Piece.whole(name, tuple(tensor.shape)), tensor.dtype)
        return Shard(tensor, (span,), replica=rank, replicas=ranks, replicas_agree=self.gradients_are_averaged)


class DDP(Replicated):
    gradients_are_averaged = True
