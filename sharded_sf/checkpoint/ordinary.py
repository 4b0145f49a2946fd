"""An ordinary model or adapter, in files or a state dict, read as if it were a checkpoint."""

import pickle
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch.distributed.tensor import DTensor

from sharded_sf.checkpoint.adapters import adapter_as_loaded, leave_base_weights
from sharded_sf.checkpoint.importers.run import without_wrappers
from sharded_sf.checkpoint.live import LiveRun, dtype_name, to_numpy
from sharded_sf.checkpoint.meta_model import meta_copy
from sharded_sf.format.arrays import Read
from sharded_sf.format.errors import CheckpointError, naming_errors, some_of
from sharded_sf.format.manifest import StrPath, TensorInfo
from sharded_sf.format.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODEL_WEIGHTS,
    read_json,
    refuse_quantized,
    transformers_config,
    weight_files,
)
from sharded_sf.kernels.ranges import read_range
from sharded_sf.pieces import Piece

# By name: each tensor's description, and a function that gives its values.
_Tensors = dict[str, tuple[TensorInfo, Callable[[], torch.Tensor]]]


def open_ordinary_model(
    source: StrPath | Mapping[str, torch.Tensor], live: LiveRun
) -> tuple[dict[str, TensorInfo], Read]:
    """Describe the source's tensors under the names of the running model. An adapter narrows `live` to itself."""
    if isinstance(source, Mapping):
        tensors = _as_they_are(_checked(source))
    elif (Path(source) / ADAPTER_CONFIG).exists():
        tensors = _open_adapter(Path(source), live)
    else:
        tensors = _open_model(Path(source), live)

    def read(slot: str, piece: Piece) -> np.ndarray:
        _, values = tensors[piece.name]
        sides = tuple(slice(at, at + extent) for at, extent in zip(piece.offset, piece.size, strict=True))
        return to_numpy(read_range(values().detach()[sides], piece.start, piece.stop))

    return {name: info for name, (info, _) in tensors.items()}, read


def _open_adapter(folder: Path, live: LiveRun) -> _Tensors:
    stored, config = _map_folder(folder, ADAPTER_WEIGHTS), read_json(folder / ADAPTER_CONFIG)
    with naming_errors(folder):
        if whole := weight_files(folder):
            raise CheckpointError(f"it holds both an adapter and {whole[0].name}; put them in separate folders")
        loaded = adapter_as_loaded(live, config, stored)
        leave_base_weights(live, loaded)
    return _as_they_are(loaded)


def _open_model(source: Path, live: LiveRun) -> _Tensors:
    stored = _map_folder(source, MODEL_WEIGHTS) if source.is_dir() else _checked(_map_file(source))
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(live.engine.module, transformers.PreTrainedModel)):
        return _as_they_are(stored)
    from sharded_sf.checkpoint import pretrained

    config, model = transformers_config(source), meta_copy(live)
    with naming_errors(source):
        sources, unused = pretrained.correspond(model, stored, stored.__getitem__)
        if config and unused:
            refuse_quantized(config)
            # What the folder's own model has and this one lacks, such as a further layer, is a mismatch.
            described = pretrained.model_described_in(source, type(model))
            if set(unused) <= set(pretrained.correspond(described, stored, stored.__getitem__).unused):
                pretrained.warn_of_unused(source, model, unused)
                unused = []
    tensors = _as_they_are({name: stored[name] for name in unused})  # for the load to refuse by name
    for name, origin in sources.items():
        if isinstance(origin, str):
            tensors |= _as_they_are({name: stored[origin]})
        else:
            tensors[name] = _describe(name, origin.shape, origin.dtype), origin.compute
    return tensors


def _as_they_are(tensors: Mapping[str, torch.Tensor]) -> _Tensors:
    return {name: (_describe(name, tuple(t.shape), t.dtype), t.detach) for name, t in tensors.items()}


def _describe(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> TensorInfo:
    with naming_errors(name):
        return TensorInfo("frozen", shape, dtype_name(dtype), {"weight": dtype_name(dtype)})


def _checked(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor) or tensor.is_meta:
            raise CheckpointError(f"{name}: is not a whole tensor with values")
    return {without_wrappers(name): tensor for name, tensor in tensors.items()}


def _map_folder(folder: Path, candidates: tuple[str, ...]) -> dict[str, torch.Tensor]:
    if not (paths := weight_files(folder, candidates)):
        raise CheckpointError(f"{folder} holds none of {some_of(candidates)}")
    return _checked({name: tensor for path in paths for name, tensor in _map_file(path).items()})


def _map_file(path: Path) -> dict[str, torch.Tensor]:
    """Map a file of weights into memory.

    The tensors are views of the mapped file, so a rank reads only the pages of its own pieces.
    """
    with naming_errors(path):
        try:
            if path.suffix == ".bin":  # files from before torch 1.6 cannot be mapped
                return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise CheckpointError(f"is damaged, or not a file of weights ({error})") from error
