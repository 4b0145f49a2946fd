"""DeepSpeed's own checkpoints of ZeRO stages 1, 2 and 3."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from sharded_sf.checkpoint.importers.adapter import StoredAdapter
from sharded_sf.checkpoint.importers.pickles import DiskTensor, TorchFiles
from sharded_sf.checkpoint.importers.run import (
    ImportedRun,
    SavedTensor,
    ScatteredTensor,
    hyperparameters,
    json_items,
    to_json_value,
    without_wrappers,
)
from sharded_sf.foreign_names import DEEPSPEED_LOSS_SCALE, DEEPSPEED_PROGRESS
from sharded_sf.format.adapter import is_of_peft_model
from sharded_sf.format.errors import CheckpointError, naming_errors, some_of
from sharded_sf.format.manifest import expect_file_name
from sharded_sf.format.model_folder import ADAPTER_CONFIG
from sharded_sf.pieces import Piece

# The rest of the model file's keys are the user's `client_state`.
_DEEPSPEED_KEYS = re.compile(
    r"module|optimizer|buffer_names|(frozen_)?param_.*|shared_params|data_sampler|random_ltd"
    r"|ds_.*|.*_world_size|.*checkpoint.*|" + "|".join(DEEPSPEED_PROGRESS)
)


class _Partition(NamedTuple):
    """One flat master tensor of one rank, with its optimizer state."""

    master: DiskTensor
    group: int
    slots: dict[str, DiskTensor]
    counters: dict[str, Any]


class _Fragment(NamedTuple):
    rank: int
    at: int  # in that rank's flat tensor
    piece: Piece


def find_zero_folder(source: Path) -> Path | None:
    """Return the folder of one save: `source` itself, or the one that its `latest` file names."""
    if (source / "latest").is_file():
        with naming_errors(source / "latest"):
            return source / expect_file_name((source / "latest").read_text("utf-8-sig").strip())
    if any(source.glob("*mp_rank_*_states.pt")):
        return source
    if tags := sorted({file.parent.name for file in source.glob("*/*mp_rank_*_states.pt")}):
        raise CheckpointError(f"{source} has no `latest` file; name one of its folders: {some_of(tags)}")
    return None


def read_zero(folder: Path, adapter: StoredAdapter | None) -> ImportedRun:
    """Read one save. `adapter` is the one that Trainer saved beside it, if any."""
    files = TorchFiles()
    paths, ranks = _load_optimizers(folder, files)
    stage3 = "fp32_flat_groups" in ranks[0]
    prefixes = [f"zero_pp_rank_{rank}_" for rank in range(len(ranks))] if stage3 else [""]
    models = [files.load(folder / f"{prefix}mp_rank_00_model_states.pt") for prefix in prefixes]
    files.check()

    model, partitions = models[0], [_partitions(rank) for rank in ranks]
    groups = [[hyperparameters(group) for group in _state_dict(rank)["param_groups"]] for rank in ranks]
    progress = [(groups[rank], [flat.counters for flat in flats]) for rank, flats in enumerate(partitions)]
    for path, theirs in zip(paths, progress, strict=True):
        if theirs != progress[0]:
            raise CheckpointError(f"{path} and {paths[0].name} are from different saves: their counters differ")

    tensors = {}
    paddings = ranks[0].get("param_alignment_paddings")
    for index, (shapes, *flats) in enumerate(zip(model["param_shapes"], *partitions, strict=True)):
        sizes = [flat.master.numel for flat in flats]
        layout = _each_split(shapes, len(ranks)) if stage3 else _end_to_end(shapes, sizes, paddings and paddings[index])
        for name, fragments in layout:
            with naming_errors(name):
                tensors[name] = _trained(shapes[name], fragments, flats, model["module"].get(name))
    ties = _ties(model, tensors.keys())
    tensors |= _untrained(models, {*tensors, *ties}, stage3)
    for tie, name in ties.items():
        if name in tensors and tie not in tensors:
            tensors[name].ties.append(without_wrappers(tie))

    scaler = getattr(ranks[0].get("loss_scaler"), "state", {})
    engine = {key: model[key] for key in DEEPSPEED_PROGRESS}
    if scaler.get("dynamic"):
        engine["loss_scale"] = {key: scaler[key] for key in DEEPSPEED_LOSS_SCALE}
    client_state = {k: v for k, v in model.items() if v is not None and not _DEEPSPEED_KEYS.fullmatch(k)}
    named = {without_wrappers(name): tensor for name, tensor in tensors.items()}
    run = ImportedRun(named, groups[0], len(ranks), {"deepspeed": to_json_value(engine)}, json_items(client_state))
    if adapter:
        adapter.add_to(run)
    elif _excludes_frozen(model, ranks[0].get("zero_stage", 0), tensors):
        raise CheckpointError(
            f"{folder} was saved with exclude_frozen_parameters, so it lacks any frozen weights. For a peft model, "
            f"import Trainer's checkpoint folder, which has the {ADAPTER_CONFIG}; otherwise save without that option"
        )
    return run


def _excludes_frozen(model: dict[str, Any], stage: int, saved: Collection[str]) -> bool:
    """Tell whether the save was made with `exclude_frozen_parameters`.

    Stages 2 and 3 show it by not listing frozen shapes. Under stage 1 it shows only in what is missing.
    """
    if stage >= 2:
        return model.get("frozen_param_shapes", {}) is None
    lacks_base_layers = is_of_peft_model(saved, {}) and not any(".base_layer." in name for name in saved)
    return lacks_base_layers or any(name not in saved for name in model["shared_params"].values())


def _load_optimizers(folder: Path, files: TorchFiles) -> tuple[list[Path], list[dict[str, Any]]]:
    names = sorted(path.name for path in folder.iterdir())
    if other := [name for name in names if re.search(r"mp_rank_(?!00_)|^layer_\d|^expp_rank_", name)]:
        raise CheckpointError(f"{folder / other[0]}: tensor, pipeline and expert parallelism cannot be imported")
    prefix = "bf16_" if any(name.startswith("bf16_zero_") for name in names) else ""

    def path_of(rank: int) -> Path:
        return folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    if not any(name.endswith("_optim_states.pt") for name in names):
        raise CheckpointError(f"{path_of(0)} is missing: only ZeRO stages 1 to 3 write such files")
    ranks = [files.load(path_of(0))["optimizer_state_dict"]]
    count = ranks[0]["partition_count"]
    for rank in range(1, max(count) if isinstance(count, list) else count):
        ranks.append(files.load(path_of(rank))["optimizer_state_dict"])
    return [path_of(rank) for rank in range(len(ranks))], ranks


def _state_dict(rank: dict[str, Any]) -> dict[str, Any]:
    state_dict = rank.get("base_optimizer_state") or rank["optimizer_state_dict"]
    if not isinstance(state_dict, dict):
        raise CheckpointError("a save with `elastic_checkpoint` holds no hyperparameters and cannot be imported")
    return state_dict


def _partitions(rank: dict[str, Any]) -> list[_Partition]:
    state_dict = _state_dict(rank)
    masters = rank.get("fp32_flat_groups") or rank["single_partition_of_fp32_groups"]
    keys = [(key, number) for number, group in enumerate(state_dict["param_groups"]) for key in group["params"]]
    partitions = []
    for master, (key, group) in zip(masters, keys, strict=True):
        state = state_dict["state"].get(key, {})
        slots = {name: value for name, value in state.items() if isinstance(value, DiskTensor) and value.shape}
        counters = {name: to_json_value(state[name]) for name in state.keys() - slots.keys()}
        partitions.append(_Partition(master, group, slots, counters))
    return partitions


def _end_to_end(
    shapes: dict[str, Any], sizes: list[int], paddings: list[int] | None
) -> Iterator[tuple[str, list[_Fragment]]]:
    """Locate each parameter's fragments in a save of stage 1 or 2.

    Stages 1 and 2 lay a group's parameters in a row, and cut the row among the ranks.
    """
    bounds, at = list(accumulate(sizes, initial=0)), 0
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        whole, fragments = Piece.whole("", shape), []
        for rank in range(len(sizes)):
            low, high = max(at, bounds[rank]), min(at + whole.numel, bounds[rank + 1])
            if low < high:
                fragments.append(_Fragment(rank, low - bounds[rank], whole.part(low - at, high - at)))
        yield name, fragments
        at += whole.numel + padding


def _each_split(shapes: dict[str, Any], ranks: int) -> Iterator[tuple[str, list[_Fragment]]]:
    """Locate each parameter's fragments in a save of stage 3.

    Stage 3 pads each parameter and cuts it among the ranks, which lay their parts in a row.
    """
    at = 0
    for name, shape in shapes.items():
        width = -(-prod(shape) // ranks)
        parts = (Piece.whole("", shape).part(rank * width, (rank + 1) * width) for rank in range(ranks))
        yield name, [_Fragment(rank, at, piece) for rank, piece in enumerate(parts) if piece.numel]
        at += width


def _gather(shape: tuple[int, ...], fragments: list[_Fragment], flats: list[DiskTensor]) -> ScatteredTensor:
    parts = tuple((piece, flats[rank].narrow(at, piece.numel)) for rank, at, piece in fragments)
    return ScatteredTensor(shape, flats[0].dtype, parts)


def _trained(
    shape: tuple[int, ...], fragments: list[_Fragment], flats: list[_Partition], in_model: DiskTensor | None
) -> SavedTensor:
    weight = _gather(shape, fragments, [flat.master for flat in flats])
    slots = {slot: _gather(shape, fragments, [flat.slots[slot] for flat in flats]) for slot in flats[0].slots}
    dtype = (in_model or weight).dtype
    return SavedTensor(weight, dtype, "trainable", group=flats[0].group, state=slots | flats[0].counters)


def _ties(model: dict[str, Any], trained: Iterable[str]) -> dict[str, str]:
    """Map each further name of a shared tensor to its first.

    `shared_params` misses two names within one module, and buffers; those show by their shared storage.
    """
    stored = {name: tensor for name, tensor in model["module"].items() if isinstance(tensor, DiskTensor)}
    known = {*trained, *(model.get("frozen_param_shapes") or ())}
    ties, first_with = dict(model["shared_params"]), dict[DiskTensor, str]()
    for name in sorted(stored, key=lambda name: name not in known):
        if name not in ties and (first := first_with.setdefault(stored[name], name)) != name and name not in known:
            ties[name] = first
    return ties


def _untrained(models: list[dict[str, Any]], done: set[str], stage3: bool) -> dict[str, SavedTensor]:
    model, tensors = models[0], {}
    buffers, frozen_shapes = set(model["buffer_names"]), model.get("frozen_param_shapes") or {}
    for name, tensor in model["module"].items():
        if name in done or name.endswith("_extra_state") or not isinstance(tensor, DiskTensor):
            continue
        if name in buffers or not stage3:
            weight = ScatteredTensor.of(tensor)
        elif name in frozen_shapes:
            [(_, fragments)] = _each_split({name: frozen_shapes[name]}, len(models))
            weight = _gather(frozen_shapes[name], fragments, [m["frozen_param_fragments"][name] for m in models])
        else:
            raise CheckpointError(f"{name} is neither trained nor frozen, so ZeRO-3 did not save its values")
        tensors[name] = SavedTensor(weight, weight.dtype, "buffer" if name in buffers else "frozen")
    return tensors
