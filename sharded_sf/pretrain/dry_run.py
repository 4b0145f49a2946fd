"""Checking a config, and sizing its model and state without allocating them."""

from contextlib import closing

import torch

from sharded_sf.pretrain.checkpoints import require_resume_from
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.data.locate import is_hub_name
from sharded_sf.pretrain.data.sources import load_tokenizer, open_sources
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import DataError
from sharded_sf.pretrain.model import describe_model, model_on_meta
from sharded_sf.pretrain.optimizers import build_optimizer
from sharded_sf.pretrain.parallel import require_trackers

# Bytes for a parameter in bf16 training, beside the optimizer's state: (on every rank, divided among them).
_WEIGHTS_AND_GRADIENTS = {
    "DDP": (8, 0),  # fp32 weights and gradients
    "ZeRO-1": (4, 4),  # bf16 weights and gradients; fp32 master
    "ZeRO-2": (2, 6),
    "ZeRO-3": (0, 8),
    "FSDP2": (0, 8),
}


def dry_run(config: TrainConfig) -> str:
    require_trackers(config)
    require_resume_from(config)
    ranks = config.dry_run_ranks
    micro_batches, micro_batch_size = config.micro_batches(ranks)
    tokenizer = load_tokenizer(config.data)
    description = describe_model(config, tokenizer)
    parameters = sum(parameter.numel() for parameter in model_on_meta(description).parameters())
    state = _state_bytes(config)
    lines = [
        f"Model: {description.model_type}, {parameters:,} parameters",
        f"Batch: {config.batch_tokens:,} tokens = {ranks} ranks x {micro_batches} micro-batches "
        f"x {micro_batch_size} sequences x {config.context} tokens",
        f"Run: {config.steps:,} steps, {config.tokens_in_steps(config.steps):,} tokens",
        f"Data: {_check_data(config, tokenizer)}",
        f"Optimizer: {config.optimizer.name}, {state} bytes of state for a parameter",
        f"GiB on each of {ranks} ranks in bf16, without activations and the engine's buffers:",
        f"  {'engine':8}{'state':>10}{'with weights and gradients':>30}",
    ]
    for engine, (replicated, divided) in _WEIGHTS_AND_GRADIENTS.items():
        own_state = state / ranks if divided else state
        state_gib, total_gib = (
            parameters * size / 2**30 for size in (own_state, own_state + replicated + divided / ranks)
        )
        lines.append(f"  {engine:8}{state_gib:10.2f}{total_gib:30.2f}")
    return "\n".join(lines)


def _state_bytes(config: TrainConfig) -> int:
    """Measured on one small matrix, which also checks the optimizer's arguments."""
    weight = torch.nn.Parameter(torch.ones(128, 128))
    optimizer = build_optimizer([weight], config)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    slots = [slot for slot in optimizer.state[weight].values() if isinstance(slot, torch.Tensor)]
    return round(sum(slot.nbytes for slot in slots) / weight.numel())


def _check_data(config: TrainConfig, tokenizer: Tokenizer) -> str:
    if remote := [source.path for source in config.data.mix if source.path and is_hub_name(source.path)]:
        return f"not read, because {remote[0]} is no local path and is taken for a hub name"
    with closing(Mixture(config, open_sources(config, tokenizer)).batches()) as batches:
        if next(batches, None) is None:
            raise DataError("the data cannot fill one batch")
    return "the first batch was read"
