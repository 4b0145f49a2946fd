"""FSDP2, HSDP and tensor parallelism: each weight is a DTensor, of which a rank holds a box."""

import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from sharded_sf.engines.base import Shard, Span
from sharded_sf.engines.names import TensorNames
from sharded_sf.engines.private import using_private_names
from sharded_sf.engines.replicated import Replicated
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

    def names(self) -> TensorNames:
        self.release()
        return super().names()

    def shard(self, tensor: torch.Tensor, name: str) -> Shard:
        if not isinstance(tensor, DTensor):
            return super().shard(tensor, name)
        mesh, shape = tensor.device_mesh, tuple(tensor.shape)
        size, offset = _size_and_offset(tensor)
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
        return Shard(
            tensor, (span,), replica=replica, replicas=replicas, replicas_agree=mesh.size() == dist.get_world_size()
        )

    def _copy_of(self, mesh: DeviceMesh) -> tuple[int, int]:
        """Return which copy this is, and of how many, of a tensor whose mesh leaves out some ranks."""
        if mesh.size() == dist.get_world_size():
            return 0, 1
        if mesh not in self._mesh_copies:
            leader = int(mesh.mesh.min())
            leads = self.sum_over_shards(torch.nn.functional.one_hot(torch.tensor(leader), dist.get_world_size())) > 0
            self._mesh_copies[mesh] = int(leads[:leader].sum()), int(leads.sum())
        return self._mesh_copies[mesh]


@using_private_names("FSDP2 and tensor parallelism")
def _size_and_offset(tensor: DTensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tuple(tensor.shape), tensor.device_mesh, tensor.placements)
