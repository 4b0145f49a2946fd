"""FSDP1: each unit's weights lie end to end in a flat parameter, of which a rank holds an equal stretch.

The optimizer has the flat parameters or, with `use_orig_params`, one view for each weight, which is empty
on the ranks that hold none of it.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.utils import _free_storage

from sharded_sf.engines.names import Names, bare_module, named_modules
from sharded_sf.engines.replicated import Replicated
from sharded_sf.optim.engine import Shard, Span
from sharded_sf.optim.flattened import is_flattened
from sharded_sf.pieces import Piece


class FSDP1(Replicated):
    sharded = True

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(bare_module(model), optimizer)
        self.units: list[Any] = [unit for unit in FullyShardedDataParallel.fsdp_modules(model) if unit._handle]
        self._prefixes = {module: prefix for prefix, module in reversed(list(named_modules(model)))}
        self.release()
        self._shards = {shard.tensor: shard for unit in self.units for shard in self._shards_of(unit)}
        if any(is_flattened(param) and param not in self._shards for param in self.module.parameters()):
            raise ValueError("FSDP has flattened this model's weights; pass the model that FSDP returned")

    def release(self) -> None:
        # After a forward pass with no backward, the root unit keeps its gathered weights, and would reuse them.
        for unit in self.units:
            if unit._is_root is not None and unit._handle.uses_sharded_strategy:  # None: nothing has run yet
                _reshard(unit, unit._handle, free_unsharded_flat_param=True)
                if hasattr(unit._flat_param, "_full_prec_full_param_padded"):
                    _free_storage(unit._flat_param._full_prec_full_param_padded)

    def names(self) -> Names:
        self.release()
        names = super().names()
        for flat in (unit._flat_param for unit in self.units if not unit._use_orig_params):
            names.parameters[flat] = self._shards[flat].spans[0].piece.name
            for tie in flat._shared_param_infos:
                first = self._prefixes[tie.prim_module] + tie.prim_param_name
                aliases = [prefix for prefix, module in named_modules(self.module) if module is tie.module]
                names.ties |= {prefix + tie.param_name: first for prefix in aliases if prefix + tie.param_name != first}
        return names

    def shard(self, tensor: torch.Tensor, name: str) -> Shard:
        return self._shards.get(tensor) or super().shard(tensor, name)

    def adopt(self) -> None:
        if any(unit._use_orig_params for unit in self.units):
            self.optimizer.register_step_pre_hook(self._give_empty_gradients)

    def _shards_of(self, unit: Any) -> list[Shard]:
        flat, spans = unit._flat_param, []
        if any(extension is not None for extension in flat._param_extensions):
            raise NotImplementedError("sharded_sf supports tensor parallelism with FSDP2 (fully_shard), not FSDP1")
        for owner, shape, strides, held in zip(
            flat._param_infos, flat._shapes, flat._strides, flat._shard_param_infos, strict=True
        ):
            name = self._prefixes[owner.module] + owner.param_name
            if not torch.empty_strided(shape, strides, device="meta").is_contiguous():
                raise NotImplementedError(
                    f"{name} is not contiguous, as with channels_last, and FSDP1 shards it in the order of its "
                    "memory. Make it contiguous, or use FSDP2 (fully_shard)."
                )
            start = held.intra_param_start_idx or 0
            piece = Piece.flat(name, tuple(shape), start, start + (held.numel_in_shard or 0))
            spans.append(Span(held.offset_in_shard or 0, piece, flat.dtype))
        whole = Shard(flat, tuple(spans), None, *_replica_of(unit))
        if not unit._use_orig_params:
            return [whole]
        if flat._params[0].dtype != flat.dtype:  # Accelerate has upcast the flat parameter, and left the views behind
            unit._handle._use_sharded_views()
        views = zip(flat._params, spans, strict=True)
        return [replace(whole, tensor=view, spans=(span._replace(offset=0),)) for view, span in views]

    def _give_empty_gradients(self, *_: Any) -> None:
        """FSDP gives an empty view no gradient. With one, every rank steps, counts and reduces the same tensors."""
        for handle in (unit._handle for unit in self.units if unit._use_orig_params):
            for view, unused in zip(handle.flat_param._params, handle.flat_param._is_grad_none_mask, strict=True):
                if not view.numel() and view.requires_grad and not unused and handle.sharded_grad is not None:
                    view.grad = torch.zeros_like(view)


def _replica_of(unit: Any) -> tuple[int, int]:
    """Which copy of its stretch this rank holds, and of how many."""
    if not unit._handle.uses_sharded_strategy:
        return dist.get_rank(), dist.get_world_size()
    if (across := getattr(unit, "_inter_node_pg", None)) is not None:  # hybrid sharding
        return across.rank(), across.size()
    if unit.world_size != dist.get_world_size():
        raise NotImplementedError("sharded_sf supports FSDP1 over all the ranks, not over a group of some of them")
    return 0, 1
