"""An ordinary model, in safetensors files or a state dict, read as if it were a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch.distributed.tensor import DTensor

from sharded_sf.checkpoint.importers.run import without_wrappers
from sharded_sf.checkpoint.live import dtype_name, to_numpy
from sharded_sf.format.arrays import Read
from sharded_sf.format.errors import CheckpointError, about
from sharded_sf.format.layouts import model_files
from sharded_sf.format.manifest import StrPath, TensorInfo
from sharded_sf.kernels.ranges import read_range
from sharded_sf.pieces import Piece


def open_ordinary_model(source: StrPath | Mapping[str, torch.Tensor]) -> tuple[dict[str, TensorInfo], Read]:
    found = source if isinstance(source, Mapping) else _map_files(Path(source))
    tensors = {without_wrappers(name): tensor for name, tensor in found.items()}
    infos = {}
    for name, tensor in tensors.items():
        with about(name):
            if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor) or tensor.is_meta:
                raise CheckpointError("is not a whole tensor with values")
            dtype = dtype_name(tensor.dtype)
        infos[name] = TensorInfo("frozen", tuple(tensor.shape), dtype, {"weight": dtype})

    def read(slot: str, piece: Piece) -> np.ndarray:
        sides = tuple(slice(at, at + extent) for at, extent in zip(piece.offset, piece.size, strict=True))
        return to_numpy(read_range(tensors[piece.name].detach()[sides], piece.start, piece.stop))

    return infos, read


def _map_files(source: Path) -> dict[str, torch.Tensor]:
    """The tensors are views of mapped files, so a rank reads only the pages of its own pieces."""
    tensors: dict[str, torch.Tensor] = {}
    for path in model_files(source) if source.is_dir() else [source]:
        try:
            with about(path), safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CheckpointError(f"{path} is damaged, or not a safetensors file ({error})") from error
    return tensors
