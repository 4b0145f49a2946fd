"""A saved run in terms that no longer depend on the format that it came in."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from sharded_sf.checkpoint.importers.pickles import DiskTensor
from sharded_sf.foreign_names import WRAPPED_MODULE
from sharded_sf.format.arrays import copy_overlap, empty
from sharded_sf.format.errors import CheckpointError
from sharded_sf.format.parallel import JOB_BYTES, parts
from sharded_sf.pieces import Piece


class LazyTensor(Protocol):
    """A tensor whose elements are read on demand: from a file, or from a conversion of what is in files."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    def read(self, start: int, stop: int) -> np.ndarray: ...


@dataclass(frozen=True)
class ScatteredTensor:
    """A tensor whose pieces lie in files. Each `LazyTensor` holds its piece's elements in order."""

    shape: tuple[int, ...]
    dtype: str
    parts: tuple[tuple[Piece, LazyTensor], ...]

    def __post_init__(self) -> None:
        fits = all(piece.numel == prod(disk.shape) and disk.dtype == self.dtype for piece, disk in self.parts)
        if not fits or sum(map(self.whole.overlap, (piece for piece, _ in self.parts))) != prod(self.shape):
            raise CheckpointError(f"the saved parts do not make up a tensor of shape {self.shape}")

    @classmethod
    def of(cls, tensor: LazyTensor) -> Self:
        return cls(tensor.shape, tensor.dtype, ((Piece.whole("", tensor.shape), tensor),))

    @property
    def whole(self) -> Piece:
        return Piece.whole("", self.shape)

    def read(self, target: Piece) -> np.ndarray:
        out, (low, high), copied = empty(target.numel, self.dtype), target.span, 0
        for piece, disk in self.parts:
            first, last = piece.count_before(low), piece.count_before(high)
            if first < last:
                copy_overlap(piece.part(first, last), disk.read(first, last), target, out)
                copied += piece.overlap(target)
        if copied != target.numel:
            raise CheckpointError(f"the saved parts of {target.name} overlap or leave a gap")
        return out


class StoredModel(NamedTuple):
    """A model's state dict, and what else is known of it."""

    tensors: Mapping[str, Any]
    in_order: bool = True  # whether the names come in the order of the model's parameters
    buffers: Collection[str] = ()


@dataclass
class SavedTensor:
    weight: ScatteredTensor  # the master, where there is one
    dtype: str  # in the model
    kind: str = "frozen"
    ties: list[str] = field(default_factory=list)
    group: int | None = None
    state: dict[str, Any] = field(default_factory=dict)


@dataclass
class ImportedRun:
    tensors: dict[str, SavedTensor]
    groups: list[dict[str, Any]]
    ranks: int = 1
    engine: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    companions: dict[str, bytes] = field(default_factory=dict)


def restore_ties(tensors: dict[str, SavedTensor]) -> None:
    """Find tied weights that were saved as separate tensors, and tie them again.

    DCP and peft store a tied weight under each name, but its state under one. The others must become x too.
    """

    def sample(tensor: SavedTensor) -> tuple[Any, ...]:
        weight = tensor.weight
        return weight.shape, weight.dtype, weight.read(weight.whole.part(0, 256)).tobytes()

    trained: dict[tuple[Any, ...], list[SavedTensor]] = {}
    for tensor in tensors.values():
        if tensor.state:
            trained.setdefault(sample(tensor), []).append(tensor)
    for name, tensor in list(tensors.items()):
        for twin in [] if tensor.state else trained.get(sample(tensor), []):
            if _same_and_not_constant(tensor.weight, twin.weight):
                twin.ties.append(name)
                del tensors[name]
                break


def _same_and_not_constant(a: ScatteredTensor, b: ScatteredTensor) -> bool:
    varies = False
    for piece in parts(a.whole, JOB_BYTES // 8):
        values = a.read(piece)
        if not np.array_equal(values, b.read(piece)):
            return False
        varies = varies or bool((values != values[0]).any())
    return varies


def to_json_value(value: Any) -> Any:
    """Convert a value from a pickle to JSON, or raise TypeError. A tensor of one element becomes a number."""
    if isinstance(value, DiskTensor):
        value = ScatteredTensor.of(value)
    if isinstance(value, ScatteredTensor) and value.whole.numel == 1 and value.dtype != "complex64":
        return value.read(value.whole).item()
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_json_value(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__} stands where a plain value should")


def json_items(items: dict[Any, Any]) -> dict[str, Any]:
    """The items that are JSON, such as a step count; not a generator's state, an object, or a dict keyed by numbers."""
    kept: dict[str, Any] = {}
    for key, value in items.items():
        with suppress(TypeError):
            kept |= to_json_value({key: value})
    return kept


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return json_items({key: value for key, value in group.items() if key not in ("params", "param_names")})


def without_wrappers(name: str) -> str:
    """Return a tensor's name without what torch.compile, activation checkpointing and FSDP1 put into it."""
    wrappers = set(WRAPPED_MODULE.values()) - {"module"}  # which may be a child of the model's own
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in wrappers), last])


def own_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to the one that the bare model has. `module.` is DDP's only if every name starts with it."""
    own = {name: without_wrappers(name) for name in names}
    if all(name.startswith("module.") for name in own.values()):
        return {saved: name.removeprefix("module.") for saved, name in own.items()}
    return own
