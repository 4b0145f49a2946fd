"""Loading into a live run: every rank verifies what it needs, the ranks agree, and only then is it copied."""

from collections.abc import Callable, Iterator, Mapping
from operator import or_
from pathlib import Path
from typing import Any

import torch

from sharded_sf.checkpoint.adapters import narrow_to_saved
from sharded_sf.checkpoint.conversion import MethodConversion, changes_method
from sharded_sf.checkpoint.live import LiveRun, LocalPiece
from sharded_sf.checkpoint.matching import Sources, check_state, match_groups, match_tensors
from sharded_sf.checkpoint.ordinary import open_ordinary_model
from sharded_sf.checkpoint.rank_state import decode_rank_state
from sharded_sf.checkpoint.save import finish_saves
from sharded_sf.checkpoint.together import together
from sharded_sf.format.arrays import Read, read_model
from sharded_sf.format.errors import CheckpointError, naming_errors, some_of
from sharded_sf.format.header import read_header_bytes
from sharded_sf.format.manifest import (
    MANIFEST,
    MODULE_STATE,
    Manifest,
    StrPath,
    TensorInfo,
    rank_state_name,
    read_manifest,
)
from sharded_sf.format.parallel import JOB_BYTES, for_each, parts
from sharded_sf.format.reader import Reader, read_companions
from sharded_sf.pieces import Piece
from sharded_sf.ranks import Ranks

_PART = JOB_BYTES // 8  # elements of each slot that a thread holds at a time
# How torch's optimizers compute is a choice for the machine that runs them, not a hyperparameter.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


def load_checkpoint(path: StrPath, model: Any, optimizer: Any, *, change_method: bool = False) -> Any:
    """Continue the run saved at `path`, by any engine on any number of ranks, and return its `extra`.

    Call it on every rank, with one optimizer or a list of them. The hyperparameters become the checkpoint's; the
    storage and the mode stay the optimizer's. If the checkpoint is damaged or does not fit, all ranks raise and
    nothing has changed.

    Args:
        path: a checkpoint's folder, sharded or consolidated.
        model, optimizer: as for `save_checkpoint`.
        change_method: allow a checkpoint of another method, such as AdamW's. The optimizer then starts from the saved
            model, keeps the step and Adam's v, and has its own hyperparameters.
    """
    finish_saves()
    ranks, live = Ranks(), LiveRun(model, optimizer)
    manifest = _agreed_manifest(path, ranks)
    with together(ranks):
        narrow_to_saved(live, path, manifest)
        with naming_errors(path):
            sources = match_tensors(live, manifest.tensors)
            conversion = (
                change_method and changes_method(live, manifest, sources) and MethodConversion(live, manifest, sources)
            )
            as_loaded = conversion.manifest if conversion else manifest
            check_state(live, as_loaded, sources)
            settings = match_groups(live, as_loaded, sources)
        read = _verified(Path(path), manifest, live, sources, ranks, lambda info: list(info.slots))
        _check_copies(live, manifest.tensors, sources, read)
        modules, extra_states = live.modules_with_extra_state(), _read_state(path, manifest, MODULE_STATE) or {}
        if unknown := extra_states.keys() - modules.keys():
            raise CheckpointError(f"{path}: the model lacks {some_of(sorted(unknown))}")
    for number, saved in settings.items():
        _set_hyperparameters(live.groups[number], saved)
    first_pieces = {shard: shard.spans[0].piece for shard in live.shards if shard.spans}
    incoming = {shard: as_loaded.tensors[sources[piece.name][0]] for shard, piece in first_pieces.items()}
    with live.others_at_x(), live.loading(incoming), together(ranks):
        _copy(live, as_loaded.tensors, sources, conversion.reader(read) if conversion else read, state_from=as_loaded)
        live.engine.load_counters(manifest.engine)
        for key, state in extra_states.items():
            modules[key].set_extra_state(state)
    return manifest.extra


def load_weights(source: StrPath | Mapping[str, torch.Tensor], model: Any, optimizer: Any) -> None:
    """Start afresh from a model, with z = x = its weights and no other state. Call it on every rank.

    The optimizer keeps its own hyperparameters.

    Args:
        source: a checkpoint, whose x is taken; a safetensors file; a folder that `from_pretrained` takes; a peft
            adapter's folder; or a state dict.
        model, optimizer: as for `save_checkpoint`.
    """
    finish_saves()
    ranks, live = Ranks(), LiveRun(model, optimizer)
    folder = None if isinstance(source, Mapping) else Path(source)
    is_checkpoint = ranks.all_reduce(folder is not None and (folder / MANIFEST).exists(), or_)
    manifest = _agreed_manifest(folder, ranks) if folder and is_checkpoint else None
    with together(ranks):
        if not manifest:
            tensors, read = open_ordinary_model(source, live)
        elif folder:
            narrow_to_saved(live, folder, manifest)
        with naming_errors(folder or "the state dict"):
            sources = match_tensors(live, manifest.tensors if manifest else tensors)
        if folder and manifest:
            tensors, read = manifest.tensors, _verified(folder, manifest, live, sources, ranks, _model_slots)
        _check_copies(live, tensors, sources, read)
    with live.others_at_x(), live.loading(dict.fromkeys(live.shards)), together(ranks):
        _copy(live, tensors, sources, read, state_from=None)


def load_rank_state(path: StrPath, rank: int | None = None) -> Any:
    """Return what a rank gave to `save_checkpoint` as `rank_state`, or None. One rank may call it alone.

    Args:
        path: a checkpoint's folder.
        rank: whose state to return. By default it is this rank's, and then None if another number of ranks saved.
    """
    manifest, ranks = read_manifest(path), Ranks()
    if rank is None and manifest.ranks != ranks.size:
        return None
    rank = ranks.rank if rank is None else rank
    return _read_state(path, manifest, rank_state_name(rank), rank)


def _read_state(path: StrPath, manifest: Manifest, name: str, rank: int = 0) -> Any:
    if name not in manifest.tensors:
        return None
    whole = Piece.whole(name, manifest.tensors[name].shape)
    reader = Reader(path, manifest, {(name, "weight"): [whole]}, (rank, max(1, manifest.ranks)))
    return decode_rank_state(reader.read("weight", whole).tobytes())


def _agreed_manifest(path: StrPath, ranks: Ranks) -> Manifest:
    with together(ranks):
        manifest = read_manifest(path)
    if len(ranks.all_reduce({manifest.save_id}, or_)) > 1:
        raise CheckpointError(f"the ranks see different saves at {path}; they need a shared file system")
    return manifest


def _model_slots(info: TensorInfo) -> list[str]:
    return [info.model_slot] if info.model_slot in info.slots else ["y", "d"]


def _verified(
    folder: Path,
    manifest: Manifest,
    live: LiveRun,
    sources: Sources,
    ranks: Ranks,
    slots_of: Callable[[TensorInfo], list[str]],
) -> Read:
    """Check this rank's pieces, and its share of what belongs to no piece. The data is read and dropped."""
    pieces = {
        source: [held.piece.renamed(source) for held in live.held[name]] for name in sources for source in sources[name]
    }
    rank_states = [name for name, info in manifest.tensors.items() if not info.in_model]
    pieces |= {
        name: [Piece.whole(name, manifest.tensors[name].shape)] for name in rank_states[ranks.rank :: ranks.size]
    }
    wanted = {(name, slot): pieces[name] for name in pieces for slot in slots_of(manifest.tensors[name])}
    for name in list(manifest.files)[ranks.rank :: ranks.size]:
        read_header_bytes(folder, name, manifest)
    if ranks.rank == 0:
        read_companions(folder, manifest)
    reader = Reader(folder, manifest, wanted, (ranks.rank, ranks.size))
    jobs = ((slot, part) for (_, slot), held in wanted.items() for piece in held for part in parts(piece, _PART))
    for_each(lambda job: reader.read(*job), jobs)
    return reader.read


def _check_copies(live: LiveRun, tensors: Mapping[str, TensorInfo], sources: Sources, read: Read) -> None:
    for name, copies in sources.items():
        for _, part in _parts_of(live, name) if len(copies) > 1 else ():
            if len({read_model(read, tensors[copy], part.renamed(copy)).tobytes() for copy in copies}) > 1:
                raise CheckpointError(f"{' and '.join(copies)} are tied in the model, but were saved unequal")


def _parts_of(live: LiveRun, name: str) -> Iterator[tuple[LocalPiece, Piece]]:
    return ((held, part) for held in live.held[name] for part in parts(held.piece, _PART))


def _copy(
    live: LiveRun, tensors: Mapping[str, TensorInfo], sources: Sources, read: Read, state_from: Manifest | None
) -> None:
    """Copy all the slots that a manifest lists, or with None the model alone."""

    def copy(job: tuple[LocalPiece, Piece]) -> None:
        held, part = job
        saved = part.renamed(sources[part.name][0])
        info = tensors[saved.name]
        if state_from and held.shard.group is not None:
            values = {slot: read(slot, saved) for slot in info.without_derived_x().slots}
            live.write(held, part, values, state_from.owner_of(info).storage)
        else:
            live.write(held, part, {"weight": read_model(read, info, saved)}, "plain")

    live.synchronize()
    for_each(copy, (job for name in sources for job in _parts_of(live, name)))
    live.synchronize()


def _set_hyperparameters(group: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in saved.items():
        if isinstance(group.get(key), torch.Tensor):
            group[key].fill_(value)
        elif key not in _KERNEL_CHOICES:
            group[key] = tuple(value) if isinstance(group.get(key), tuple) and isinstance(value, list) else value
