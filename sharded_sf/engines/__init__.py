"""An `Engine` for each way of spreading a model over ranks."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from sharded_sf.engines.base import Engine
from sharded_sf.engines.fsdp1 import FSDP1
from sharded_sf.engines.fsdp2 import FSDP2
from sharded_sf.engines.names import bare_module, wrapper_chain
from sharded_sf.engines.replicated import DDP, Replicated, is_flattened


def describe_engine(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Engine:
    """Return the engine that trains `model`, which is what the engine returned, with any bare optimizer."""
    if "deepspeed" in sys.modules:
        from sharded_sf.engines import deepspeed

        if found := deepspeed.describe(model, optimizer):
            return found
    params = [*model.parameters(), *(param for group in optimizer.param_groups for param in group["params"])]
    if any(map(is_flattened, params)):
        return FSDP1(model, optimizer)
    if any(isinstance(param, DTensor) for param in params):
        return FSDP2(bare_module(model), optimizer)
    joined = (layer for layer in wrapper_chain(model) if isinstance(layer, DistributedDataParallel))
    is_ddp = any(layer.process_group.size() == dist.get_world_size() for layer in joined)
    return (DDP if is_ddp else Replicated)(bare_module(model), optimizer)
