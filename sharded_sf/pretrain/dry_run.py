"""Making the checks of a real start, and sizing the model and its state without allocating them."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sharded_sf.format.manifest import read_manifest
from sharded_sf.pretrain import changes, cluster, handover
from sharded_sf.pretrain.budget import describe_length, last_step
from sharded_sf.pretrain.checkpoints import Progress, check_resume, files_of, first_usable
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.data.locate import exists, is_hub_name
from sharded_sf.pretrain.data.sources import load_tokenizer, open_sources
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import ConfigError, DataError, writing_to
from sharded_sf.pretrain.ledger import Ledger
from sharded_sf.pretrain.model import describe_model, model_on_meta
from sharded_sf.pretrain.output import OutputFolder
from sharded_sf.pretrain.parallel import accelerator_for
from sharded_sf.pretrain.preflight import Rehearsal, lack_of_room, room_needed
from sharded_sf.pretrain.starting_point import candidates

# Bytes for a parameter in bf16 training, beside the optimizer's state: (on every rank, divided among them).
_WEIGHTS_AND_GRADIENTS = {
    "DDP": (8, 0),  # fp32 weights and gradients
    "ZeRO-1": (8, 4),  # bf16 weights and gradients, and the gradients' fp32 sum; fp32 master
    "ZeRO-2": (2, 8),
    "ZeRO-3": (0, 10),
    "FSDP2": (0, 8),
    "FSDP2 without resharding": (2, 8),  # the gathered bf16 weights stay from the forward pass to the backward
}


@dataclass
class _UnbuiltRun:
    config: TrainConfig
    tokenizer: Tokenizer
    description: Any
    data: Mixture | None
    optimizer: Any


def dry_run(config: TrainConfig) -> str:
    """Raise what the start of this run would, or else describe the run. Every rank calls this; nothing is left."""
    cluster.join(config.timeout_seconds)
    with accelerator_for(config):
        pass  # it refuses a launch that cannot work
    ranks = config.dry_run_ranks if config.dry_run_ranks > 1 else cluster.size()
    micro_batches, micro_batch_size = config.micro_batches(ranks)
    folder = OutputFolder(config)
    ledger = cluster.on_main(lambda: Ledger(folder))
    with writing_to(f"output_dir {folder.path}", ConfigError):
        starts = cluster.on_main(lambda: candidates(folder, ledger))
    tokenizer = cluster.on_main(lambda: load_tokenizer(config.data))
    description = describe_model(config, tokenizer)
    rehearsal = Rehearsal(config, model_on_meta(description).parameters(), torch.device("cpu"))
    parameters, state = rehearsal.parameters, rehearsal.state_bytes
    data, about_data = _open_data(config, tokenizer)
    run = _UnbuiltRun(config, tokenizer, description, data, rehearsal.optimizer)
    source, progress = cluster.on_main(lambda: _resume(run, starts))
    if data and last_step(config, progress) != progress.step:
        _read_a_batch(data, progress)
    sizes = rehearsal.save(folder, files_of(tokenizer.pretrained))
    needs = cluster.on_main(lambda: room_needed(folder, ledger, progress, sizes))
    lack = cluster.on_main(lambda: lack_of_room(needs))
    if lack and ranks == cluster.size():  # a plan for another launch may be meant for another disk too
        raise ConfigError(lack)
    cluster.on_main(folder.require_unclaimed)
    lines = [
        f"Model: {description.model_type}, {parameters:,} parameters",
        f"Batch: {config.batch_tokens:,} tokens = {ranks} ranks x {micro_batches} micro-batches "
        f"x {micro_batch_size} sequences x {config.context} tokens",
        f"Run: {describe_length(config, progress)}",
        f"Start: step {progress.step:,}" + (f", from {source}" if source else ""),
        f"Data: {about_data}",
        f"Disk: {sizes.checkpoint / 1e6:,.1f} MB a checkpoint, {sum(needs.values()) / 1e6:,.1f} MB in all"
        + (f". A start would be refused, because {lack}" if lack else ""),
        f"Optimizer: {config.optimizer.name}, {state} bytes of state for a parameter",
        f"GiB on each of {ranks} ranks in bf16, without activations and the engine's buffers:",
        f"  {'engine':24}{'state':>10}{'with weights and gradients':>30}",
    ]
    for engine, (replicated, divided) in _WEIGHTS_AND_GRADIENTS.items():
        own_state = state / ranks if divided else state
        state_gib, total_gib = (
            parameters * size / 2**30 for size in (own_state, own_state + replicated + divided / ranks)
        )
        lines.append(f"  {engine:24}{state_gib:10.2f}{total_gib:30.2f}")
    return "\n".join(lines)


def _open_data(config: TrainConfig, tokenizer: Tokenizer) -> tuple[Mixture | None, str]:
    if remote := [source.path for source in config.data.mix if source.path and is_hub_name(source.path)]:
        return None, f"not read, because {remote[0]} is no local path and is taken for a hub name"
    if config.dry_run_ranks > 1 and (absent := [s.path for s in config.data.mix if s.path and not exists(s.path)]):
        return None, f"not read, because {absent[0]} is not on this machine"
    return Mixture(config, cluster.on_main(lambda: open_sources(config, tokenizer))), "the first batch was read"


def _resume(run: _UnbuiltRun, starts: list[Path]) -> tuple[Path | None, Progress]:
    """Check the manifest of the checkpoint that the run would go on from. Its tensors are not read."""

    def check(path: Path) -> Progress:
        progress, _, data_is_new = check_resume(path, run, changes.identity_of(run))
        handover.require_same_shapes(path, read_manifest(path), run.description)
        return replace(progress, position=None) if data_is_new else progress

    return first_usable(starts, check)


def _read_a_batch(data: Mixture, progress: Progress) -> None:
    with closing(data.batches(progress.batch, progress.position)) as batches:
        if next(batches, None) is None and progress.step == 0:
            raise DataError("the data cannot fill one batch")
