"""FSDP1: each unit's weights lie end to end in a flat parameter, of which a rank holds an equal stretch.

The optimizer has the flat parameters or, with `use_orig_params`, one view for each weight, which is empty
on the ranks that hold none of it.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from sharded_sf.engines.base import Shard, Span
from sharded_sf.engines.names import TensorNames, bare_module, named_modules
from sharded_sf.engines.private import using_private_names
from sharded_sf.engines.replicated import Replicated, is_flattened
from sharded_sf.engines.wrappers import parameters_of
from sharded_sf.pieces import Piece


class FSDP1(Replicated):
    sharded = switches_together = True

    @using_private_names("FSDP1")
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(bare_module(model), optimizer)
        self.units: list[Any] = [unit for unit in FullyShardedDataParallel.fsdp_modules(model) if unit._handle]
        self._prefixes = {module: prefix for prefix, module in reversed(list(named_modules(model)))}
        self.release()
        self._shards = {shard.tensor: shard for unit in self.units for shard in self._shards_of(unit)}
        if any(is_flattened(param) and param not in self._shards for param in self.module.parameters()):
            raise ValueError("FSDP has flattened this model's weights; pass the model that FSDP returned")

    def gradient_holders(self, stepped: list[torch.Tensor]) -> list[torch.Tensor]:
        ours = set(stepped)
        flats = (unit._flat_param for unit in self.units)
        return [*stepped, *(flat for flat in flats if flat._params and not ours.isdisjoint(flat._params))]

    @using_private_names("FSDP1")
    def release(self) -> None:
        from torch.distributed.fsdp._runtime_utils import _reshard
        from torch.distributed.utils import _free_storage

        if any(unit.training_state.name == "SUMMON_FULL_PARAMS" for unit in self.units):
            raise RuntimeError(
                "the weights cannot switch between x and y inside summon_full_params. "
                "Enter `with sharded_sf.averaged(optimizer):` first."
            )
        # After a forward pass with no backward, the root unit keeps its gathered weights, and would reuse them.
        for unit in self.units:
            if unit._is_root is not None and unit._handle.uses_sharded_strategy:  # None: nothing has run yet
                _reshard(unit, unit._handle, free_unsharded_flat_param=True)
                if hasattr(unit._flat_param, "_full_prec_full_param_padded"):
                    _free_storage(unit._flat_param._full_prec_full_param_padded)

    @using_private_names("FSDP1")
    def names(self) -> TensorNames:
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
        whole = Shard(flat, tuple(spans), None, *_replica_of(unit), replicas_agree=True)
        if not unit._use_orig_params:
            return [whole]
        if flat._params[0].dtype != flat.dtype:  # Accelerate has upcast the flat parameter, and left the views behind
            unit._handle._use_sharded_views()
        views = zip(flat._params, spans, strict=True)
        return [replace(whole, tensor=view, spans=(span._replace(offset=0),)) for view, span in views]

    @using_private_names("FSDP1")
    def _give_empty_gradients(self, *_: Any) -> None:
        """Give each empty view an empty gradient.

        FSDP gives an empty view no gradient. With one, every rank steps, counts and reduces the same tensors.
        """
        for handle in (unit._handle for unit in self.units if unit._use_orig_params):
            for view, unused in zip(handle.flat_param._params, handle.flat_param._is_grad_none_mask, strict=True):
                if not view.numel() and view.requires_grad and not unused and handle.sharded_grad is not None:
                    view.grad = torch.zeros_like(view)


def _replica_of(unit: Any) -> tuple[int, int]:
    """Return which copy of its stretch this rank holds, and of how many."""
    if not unit._handle.uses_sharded_strategy:
        return dist.get_rank(), dist.get_world_size()
    if (across := getattr(unit, "_inter_node_pg", None)) is not None:  # hybrid sharding
        return across.rank(), across.size()
    if unit.world_size != dist.get_world_size():
        raise NotImplementedError("sharded_sf supports FSDP1 over all the ranks, not over a group of some of them")
    return 0, 1


def fit_state_dicts(optimizer: Any) -> None:
    """Give the state of flattened weights the form that `FSDP.optim_state_dict` can carry.

    A resume comes before the first forward pass, so this cannot wait until the optimizer has found its engine.
    """
    optimizer.register_state_dict_pre_hook(_allocate_flattened)
    optimizer.register_state_dict_post_hook(_widen_flattened)
    optimizer.register_load_state_dict_pre_hook(_drop_empty_views)


def _allocate_flattened(optimizer: Any) -> None:
    """Allocate the state of flattened weights before a state dict is made.

    Accelerate loads only the entries that a fresh optimizer's state dict has.
    """
    for group in optimizer.param_groups:
        for param in group["params"]:
            if is_flattened(param) and param.requires_grad:
                optimizer.allocate(param, group)


def _widen_flattened(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Give all the slots of a flattened weight one type, and make its counters tensors.

    FSDP gathers an entry only if all its slots have one type, and broadcasts only tensors. No bit is lost.
    """
    for key, _ in _flattened(optimizer, state_dict):
        state_dict["state"][key] = {name: _wide_tensor(value) for name, value in state_dict["state"][key].items()}


def _wide_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64)
    return value.float() if value.itemsize == 2 else value


def _drop_empty_views(optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Take the entries of empty views out of a state dict that is being loaded.

    For a weight of which this rank holds nothing, FSDP passes the live entry, not the saved one.
    """
    state = state_dict["state"]
    empty = (key for key, param in _flattened(optimizer, state_dict) if not param.numel())
    live = {key for key in empty if not torch.is_tensor(state[key].get("step"))}  # saved counters are tensors
    return state_dict | {"state": {key: entry for key, entry in state.items() if key not in live}}


def _flattened(optimizer: Any, state_dict: dict[str, Any]) -> list[tuple[Any, torch.Tensor]]:
    """Return the flattened weights that have an entry in a state dict, each with its key there."""
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    pairs = zip(keys, parameters_of(optimizer), strict=False)
    return [(key, param) for key, param in pairs if is_flattened(param) and key in state_dict["state"]]
