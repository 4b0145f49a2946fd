"""FSDP2, HSDP and tensor parallelism: each weight is a DTensor, of which a rank holds a box."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from sharded_sf.engines.names import Names
from sharded_sf.engines.replicated import Replicated
from sharded_sf.optim.engine import Shard, Span
from sharded_sf.pieces import Piece


class FSDP2(Replicated):
    sharded = True

    def __init__(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(module, optimizer)
        self._mesh_copies: dict[DeviceMesh, tuple[int, int]] = {}

    def release(self) -> None:
        # After a forward pass with no backward, the root module keeps its gathered weights, and would reuse them.
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def adopt(self) -> None:
        self.optimizer.register_state_dict_post_hook(_move_y_beside_v)

    def names(self) -> Names:
        self.release()
        return super().names()

    def shard(self, tensor: torch.Tensor, name: str) -> Shard:
        if not isinstance(tensor, DTensor):
            return super().shard(tensor, name)
        mesh, shape = tensor.device_mesh, tuple(tensor.shape)
        size, offset = compute_local_shape_and_global_offset(shape, mesh, tensor.placements)
        if not math.prod(size):
            offset = (0,) * len(shape)
        replica, replicas = self._copy_of(mesh)
        for dim, placement in enumerate(tensor.placements):
            if placement.is_partial():
                raise ValueError(f"{name} is a partial sum; only sharded and replicated weights are supported")
            if placement.is_replicate():
                replica, replicas = (
                    replica * mesh.size(dim) + mesh.get_local_rank(dim),
                    replicas * mesh.size(dim),
                )
        span = Span(0, Piece.box(name, shape, tuple(offset), tuple(size)), tensor.dtype)
        return Shard(tensor, (span,), replica=replica, replicas=replicas)

    def _copy_of(self, mesh: DeviceMesh) -> tuple[int, int]:
        """Which copy this is, and of how many, of a tensor whose mesh leaves out some ranks."""
        if mesh.size() == dist.get_world_size():
            return 0, 1
        if mesh not in self._mesh_copies:
            leader = int(mesh.mesh.min())
            leads = self.total(torch.nn.functional.one_hot(torch.tensor(leader), dist.get_world_size())) > 0
            self._mesh_copies[mesh] = int(leads[:leader].sum()), int(leads.sum())
        return self._mesh_copies[mesh]


def _move_y_beside_v(_: Any, state_dict: dict[str, Any]) -> None:
    """Lean storage shows y on the host, but torch loads a full state dict only into state that is on one device."""
    for entry in state_dict["state"].values():
        if "y" in entry:
            entry["y"] = entry["y"].to(entry["v"].device)
