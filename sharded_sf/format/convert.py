"""Conversions: to the consolidated layout, to the sharded one, and to a plain model folder."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sharded_sf.format.adapter import ADAPTER_RECORD, exportable_adapter, is_of_peft_model
from sharded_sf.format.arrays import Read, numpy_dtype, read_model
from sharded_sf.format.disk import check_destination, staged, write_companions, write_synced
from sharded_sf.format.dtypes import WEIGHT_DTYPES
from sharded_sf.format.errors import CheckpointError, expect_choice, naming_errors
from sharded_sf.format.header import FileEntry
from sharded_sf.format.layouts import INDEX_SUFFIX, parse_size, plan_ranks, plan_whole, save_prefix
from sharded_sf.format.manifest import MANIFEST, MAX_FILES, Manifest, StrPath, TensorInfo, chunk_bytes_for, parse_json
from sharded_sf.format.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_CONFIG
from sharded_sf.format.reader import Reader, read_companions
from sharded_sf.format.verify import all_finite, check_values, trained_names
from sharded_sf.format.writer import write_files
from sharded_sf.pieces import Piece

DEFAULT_SHARD_SIZE = "5GB"


class CheckpointContents(NamedTuple):
    """All that a checkpoint holds, apart from how it lies on disk."""

    manifest: Manifest
    read: Read
    companions: dict[str, bytes]


def consolidate_checkpoint(
    src: StrPath, dst: StrPath, *, max_shard_size: int | str = DEFAULT_SHARD_SIZE, overwrite: bool = False
) -> None:
    """Copy a checkpoint with every tensor made whole. The copy resumes a run, and also loads as the model x.

    Args:
        src: a checkpoint's folder, sharded or consolidated.
        dst: the folder to write. It appears whole or not at all.
        max_shard_size: the most bytes in a file, as a number or as text such as "5GB".
        overwrite: allow `dst` and all that it holds to be replaced.
    """
    max_bytes, folder = parse_size(max_shard_size), check_destination(dst, [src], overwrite)
    write_consolidated(_open(src), folder, max_bytes, "consolidate")


def shard_checkpoint(src: StrPath, dst: StrPath, ranks: int, *, overwrite: bool = False) -> None:
    """Copy a checkpoint into files of about equal size.

    Args:
        src: a checkpoint's folder, sharded or consolidated.
        dst: the folder to write. It appears whole or not at all.
        ranks: the number of files.
        overwrite: allow `dst` and all that it holds to be replaced.
    """
    if type(ranks) is not int or not 1 <= ranks <= MAX_FILES:
        raise CheckpointError(f"the number of ranks should be from 1 to {MAX_FILES}, not {ranks!r}")
    folder = check_destination(dst, [src], overwrite)
    manifest, read, companions = _open(src)
    tensors = {name: info.without_derived_x() for name, info in manifest.tensors.items()}
    manifest = replace(manifest, layout="sharded", tensors=tensors)
    with staged(folder) as staging:
        plan = plan_ranks(tensors, ranks, manifest.save_id)
        manifest.files = write_files(staging, plan, read, manifest, "shard")
        manifest.companions = write_companions(staging, companions, save_prefix(manifest.save_id))
        write_synced(staging / MANIFEST, manifest.encode())


def export_model(
    src: StrPath,
    dst: StrPath,
    *,
    dtype: object = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Write x alone, with the companion files, as a folder that `from_pretrained` loads.

    A `peft` model is written as its adapter. A NaN, or an infinity in a trained weight, is refused.

    Args:
        src: a checkpoint's folder, sharded or consolidated.
        dst: the folder to write. It appears whole or not at all.
        dtype: a torch dtype or its name, to cast x as `model.to(dtype)` would. By default x is not rounded.
        max_shard_size: the most bytes in a file, as a number or as text such as "5GB".
        overwrite: allow `dst` and all that it holds to be replaced.
    """
    cast = None if dtype is None else expect_choice(str(dtype).removeprefix("torch."), WEIGHT_DTYPES, "dtype")
    max_bytes, folder = parse_size(max_shard_size), check_destination(dst, [src], overwrite)
    manifest, read, companions = _open(src)
    trained = trained_names(manifest)

    def entry_of(key: str, name: str) -> FileEntry:
        entry = _model_entry(name, manifest.tensors[name])
        return entry._replace(key=key, dtype=_exported_dtype(entry.dtype, cast))

    def read_checked(slot: str, piece: Piece) -> np.ndarray:
        info = manifest.tensors[piece.name]
        values = read_model(read, info, piece)
        exported = _cast(values, _exported_dtype(info.model_dtype, cast), piece.name)
        if not all_finite(exported):
            check_values(values, f"{src}: {piece.name}", trained=piece.name in trained)
            # A mask of float32's lowest value works as well when bfloat16 rounds it to minus infinity.
            if info.kind != "buffer" and (np.isinf(exported) != np.isinf(values)).any():
                raise _too_large(piece.name, exported.dtype.name)
        return exported

    if is_of_peft_model(manifest.tensors, companions):
        with naming_errors(src):
            adapter = exportable_adapter(manifest.tensors, trained, companions)
        plan = {ADAPTER_WEIGHTS[0]: [entry_of(key, name) for key, name in adapter.tensors.items()]}  # peft reads one
        companions = {name: file for name, file in companions.items() if name not in (ADAPTER_RECORD, MODEL_CONFIG)}
        companions[ADAPTER_CONFIG] = json.dumps(adapter.config, indent=2).encode() + b"\n"
    else:
        entries = [entry_of(name, name) for name, info in manifest.tensors.items() if info.in_model]
        if MODEL_CONFIG in companions:
            companions[MODEL_CONFIG] = _config_with_dtype(companions[MODEL_CONFIG], entries)
        plan, index = plan_whole("model", entries, max_bytes)
        companions |= index
    with staged(folder) as staging:
        write_files(staging, plan, read_checked, manifest, "export")
        write_companions(staging, companions)


def write_consolidated(contents: CheckpointContents, folder: Path, max_bytes: int, label: str) -> None:
    source, read, companions = contents
    tensors = {
        name: replace(info, slots=info.slots | {info.model_slot: info.model_dtype})
        for name, info in source.tensors.items()
    }
    manifest = replace(source, layout="consolidated", tensors=tensors)
    state = (
        FileEntry(f"{name}.{slot}", slot, Piece.whole(name, info.shape), dtype)
        for name, info in tensors.items()
        for slot, dtype in info.slots.items()
        if slot != info.model_slot or not info.in_model
    )
    # Under the usual name, `from_pretrained` would open a peft model's file and know none of its tensors.
    stem = "peft_model" if is_of_peft_model(tensors, companions) else "model"
    weights = (_model_entry(name, info) for name, info in tensors.items() if info.in_model)
    model_plan, model_index = plan_whole(stem, weights, max_bytes)
    state_plan, state_index = plan_whole("optimizer", state, max_bytes)

    def read_with_x(slot: str, piece: Piece) -> np.ndarray:
        info = source.tensors[piece.name]
        return read(slot, piece) if slot in info.slots else read_model(read, info, piece)

    with staged(folder) as staging:
        manifest.files = write_files(staging, model_plan | state_plan, read_with_x, manifest, label)
        manifest.companions = write_companions(staging, companions | model_index | state_index)
        write_synced(staging / MANIFEST, manifest.encode())


def _open(src: StrPath) -> CheckpointContents:
    reader = Reader(src)
    companions = read_companions(reader.folder, reader.manifest)
    carried = {name: content for name, content in companions.items() if not name.endswith(INDEX_SUFFIX)}
    chunk_bytes = min(reader.manifest.chunk_bytes, chunk_bytes_for(reader.manifest.nbytes))
    return CheckpointContents(replace(reader.manifest, chunk_bytes=chunk_bytes), reader.read, carried)


def _model_entry(name: str, info: TensorInfo) -> FileEntry:
    return FileEntry(name, info.model_slot, Piece.whole(name, info.shape), info.model_dtype)


def _exported_dtype(stored: str, cast: str | None) -> str:
    return cast if cast and stored in WEIGHT_DTYPES else stored


def _cast(values: np.ndarray, dtype: str, name: str) -> np.ndarray:
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return values.astype(numpy_dtype(dtype), copy=False)
    except FloatingPointError:
        raise _too_large(name, dtype) from None


def _too_large(name: str, dtype: str) -> CheckpointError:
    return CheckpointError(f"{name} has values too large for {dtype}")


def _config_with_dtype(config: bytes, entries: list[FileEntry]) -> bytes:
    """Write the weights' type into the model's config, because `from_pretrained` casts to it."""
    numel = Counter[str]()
    for entry in entries:
        numel[entry.dtype] += entry.piece.numel * (entry.dtype in WEIGHT_DTYPES)
    with naming_errors(MODEL_CONFIG):
        settings = parse_json(config, "the model's config")
    if "model_type" not in settings or not +numel:
        return config
    settings.pop("torch_dtype", None)
    return json.dumps(settings | {"dtype": numel.most_common(1)[0][0]}, indent=2).encode() + b"\n"
