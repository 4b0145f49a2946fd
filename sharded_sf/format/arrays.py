"""The elements of pieces as flat numpy arrays."""

from collections.abc import Callable
from importlib import import_module
from math import prod

import numpy as np

from sharded_sf.format.manifest import TensorInfo
from sharded_sf.pieces import Block, Piece
from sharded_sf.rules.points import d_from_compact, x_from_lean

# read(slot, piece) gives the piece's elements of that slot. It is called from several threads.
Read = Callable[[str, Piece], np.ndarray]


def numpy_dtype(name: str) -> np.dtype:
    if name.startswith(("bfloat", "float8")):
        import_module("ml_dtypes")  # teaches numpy these; slow to load, so only when one is met
    return np.dtype(name)


def empty(numel: int, dtype: str) -> np.ndarray:
    return np.empty(numel, numpy_dtype(dtype))


def as_bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).view(np.uint8)


def copy_overlap(source: Piece, values: np.ndarray, target: Piece, out: np.ndarray) -> None:
    """Copy the elements that two pieces of a tensor share from `values` to `out`."""
    if source.is_flat and target.is_flat:
        if (low := max(source.start, target.start)) < (high := min(source.stop, target.stop)):
            out[low - target.start : high - target.start] = values[low - source.start : high - source.start]
        return
    for ours in target.blocks():
        for theirs in source.blocks():
            if all(common := ours.common(theirs)):
                _window(out, ours, common)[...] = _window(values, theirs, common)


def _window(values: np.ndarray, block: Block, sides: list[range]) -> np.ndarray:
    box = values[block.first : block.first + prod(block.size)].reshape(block.size)
    return box[tuple(slice(s.start - at, s.stop - at) for s, at in zip(sides, block.offset, strict=True))]


def read_model(read: Read, tensor: TensorInfo, piece: Piece) -> np.ndarray:
    """Return the model's unrounded value: x in any storage, or the weight where there is no x."""
    if tensor.model_slot in tensor.slots:
        return read(tensor.model_slot, piece)
    y, d = read("y", piece), read("d", piece)
    if d.dtype == np.float16:
        d = d_from_compact(d.astype(y.dtype))
    return x_from_lean(y, d, y.dtype.type(1 - tensor.counters["beta1"]))
