"""A running model and optimizer, in the terms of a checkpoint. This is where torch meets numpy."""

import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from sharded_sf.engines.base import Shard, Span
from sharded_sf.engines.names import TensorNames, named_modules
from sharded_sf.engines.wrappers import checked_optimizers_in
from sharded_sf.format.arrays import as_bytes, empty, numpy_dtype
from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError, expect_choice, naming_errors, some_of
from sharded_sf.format.manifest import LIVE_GROUP_KEYS, Manifest, Owner, TensorInfo
from sharded_sf.optim import averaged, successors
from sharded_sf.optim.attach import engine_of
from sharded_sf.optim.saved_state import IncomingState, SavedState, saved_state_of
from sharded_sf.pieces import Piece


def dtype_name(dtype: torch.dtype | np.dtype) -> str:
    return expect_choice(str(dtype).removeprefix("torch."), DTYPES, "the dtype")


def to_numpy(flat: torch.Tensor) -> np.ndarray:
    """Return a view, for a contiguous tensor on the host."""
    if not flat.numel():
        return empty(0, dtype_name(flat.dtype))
    dense = flat.cpu().contiguous().as_strided(flat.shape, (1,))  # one element may have any stride
    return dense.view(torch.uint8).numpy().view(numpy_dtype(dtype_name(flat.dtype)))


def to_torch(flat: np.ndarray) -> torch.Tensor:
    dtype = getattr(torch, dtype_name(flat.dtype))
    return torch.from_numpy(as_bytes(flat)).view(dtype) if flat.size else torch.empty(0, dtype=dtype)


def as_json(value: Any, what: str) -> Any:
    """Return a copy as it will read back. A tensor or a numpy value of one element becomes a number."""

    def number(item: Any) -> Any:
        if isinstance(item, torch.Tensor | np.ndarray | np.generic) and prod(item.shape) == 1:
            return item.item()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        copy = json.loads(json.dumps(value, default=number))
        _check_keys(value)  # after `dumps`, which refuses a value that holds itself
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{what} cannot be saved as JSON: {error}") from None
    return copy


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} would come back as a string; `rank_state` keeps such keys")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)


class LocalPiece(NamedTuple):
    """A piece of the model on this rank."""

    shard: Shard
    span: Span

    @property
    def piece(self) -> Piece:
        return self.span.piece

    def start_of(self, part: Piece) -> int:
        """Return where a part of the piece begins among the shard's elements."""
        return self.span.offset + self.piece.count_before(part.span[0])


class LiveRun:
    """A model with one or several optimizers, whose groups are numbered in one sequence.

    Several threads may `read` and `write`; they take turns, because kernels and devices expect one.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.optimizers = _optimizers_with_all_state(optimizer)
        engines = [engine_of(model, one) for one in self.optimizers]
        self.engine = engines[0]
        self.engine.release()
        self._states = [saved_state_of(one) for one in self.optimizers]
        self.groups: list[dict[str, Any]] = []
        self._homes: list[tuple[SavedState, int]] = []  # for each group, its optimizer's state and its place there
        self.shards: list[Shard] = []
        for engine, state in zip(engines, self._states, strict=True):
            self.shards += [replace(shard, group=len(self.groups) + (shard.group or 0)) for shard in engine.shards()]
            self.groups += state.optimizer.param_groups
            self._homes += [(state, number) for number in range(len(state.optimizer.param_groups))]
        self.owners = [Owner(state.method, state.storage) for state, _ in self._homes]
        stepped = Counter(span.piece.name for shard in self.shards for span in shard.spans)
        if len(engines) > 1 and (twice := [name for name, count in stepped.items() if count > 1]):
            raise CheckpointError(f"two of the optimizers train {some_of(twice)}")
        self.shards += [shard for shard in self.engine.unstepped_shards() if shard.spans[0].piece.name not in stepped]
        self.held: dict[str, list[LocalPiece]] = {}
        for shard in self.shards:
            for span in shard.spans:
                self.held.setdefault(span.piece.name, []).append(LocalPiece(shard, span))
        self.ties: dict[str, list[str]] = {name: [] for name in self.held}
        for tie, name in self.engine.ties().items():
            self.ties[name].append(tie)
        self._turn = threading.Lock()
        on_accelerator = any(shard.tensor.device.type != "cpu" for shard in self.shards)
        self._device = torch.accelerator.current_device_index() if on_accelerator else None

    @contextmanager
    def others_at_x(self) -> Iterator[None]:
        """Inside, weights that other Schedule-Free optimizers train show x, so that no model mixes x and y."""
        with ExitStack() as blocks:
            for hooks in successors.averaging_over(self.engine.module.parameters(), besides=self.optimizers):
                if other := hooks.search.optimizer():
                    blocks.enter_context(averaged(other))
                else:
                    hooks.hand_over()
            yield

    def prepare_save(self) -> None:
        for state in self._states:
            state.prepare_save()

    @contextmanager
    def loading(self, incoming: Mapping[Shard, TensorInfo | None]) -> Iterator[None]:
        """Make room in the optimizers for saved state, which the block then writes.

        Enter on every rank, once nothing can go wrong, with what is saved of each shard; None is the weight alone.

        Inside, `write` each shard. Afterwards the model computes with what was loaded.
        """
        expected: dict[SavedState, list[IncomingState]] = {state: [] for state in self._states}
        for shard, info in incoming.items():
            if shard.group is not None:
                state, number = self._homes[shard.group]
                dtypes = {slot: getattr(torch, dtype) for slot, dtype in info.slots.items()} if info else {}
                expected[state].append(IncomingState(shard.tensor, number, dtypes, info.counters if info else {}))
        with torch.inference_mode(False), torch.no_grad(), self.engine.editing(), ExitStack() as loads:
            for state, entries in expected.items():
                loads.enter_context(state.loading(entries, with_weights=True))
            yield
        torch.clear_autocast_cache()

    def describe(self) -> Manifest:
        """Return the manifest of a save made now, as yet without files."""
        buffers = set(TensorNames.of(self.engine.module).buffers.values())
        tensors = {}
        for name, ((shard, span), *_) in self.held.items():
            kind = "trainable" if shard.group is not None else "buffer" if name in buffers else "frozen"
            state = self.state_of(shard)
            with naming_errors(name):
                slots = {slot: dtype_name(dtype) for slot, dtype in state.dtypes(shard.tensor, name).items()}
                shape, dtype = tuple(span.piece.shape), dtype_name(span.dtype)
                counters = state.counters(shard.tensor, name)
            tensors[name] = TensorInfo(kind, shape, dtype, slots, self.ties[name], shard.group, counters)
        groups = [
            {key: as_json(value, f"the group's {key!r}") for key, value in group.items() if key not in LIVE_GROUP_KEYS}
            for group in self.groups
        ]
        return Manifest(
            optimizer=type(self.optimizers[0]).__name__,
            storage=self._states[0].storage,
            groups=groups,
            owners=self.owners,
            engine=as_json(self.engine.counters(), "the engine's counters"),
            tensors=tensors,
        )

    def modules_with_extra_state(self) -> dict[str, torch.nn.Module]:
        """Return the modules that have extra state, by the key that `state_dict()` gives it."""
        modules, none = named_modules(self.engine.module), torch.nn.Module.get_extra_state
        return {f"{prefix}_extra_state": m for prefix, m in modules if type(m).get_extra_state is not none}

    def read(self, slot: str, part: Piece) -> np.ndarray:
        held = next(held for held in self.held[part.name] if held.piece.overlap(part))
        start = held.start_of(part)
        with self._my_turn():
            return to_numpy(self.state_of(held.shard).read(held.shard.tensor, slot, start, start + part.numel))

    def write(self, held: LocalPiece, part: Piece, values: Mapping[str, np.ndarray], storage: str) -> None:
        tensors = {slot: to_torch(array) for slot, array in values.items()}
        with self._my_turn():
            self.state_of(held.shard).write(held.shard.tensor, held.start_of(part), tensors, storage)

    def synchronize(self) -> None:
        """Wait for the device, so that another thread can read what was written.

        Other threads use the device's default stream, which does not wait for the caller's.
        """
        if self._device is not None:
            torch.accelerator.synchronize()

    def state_of(self, shard: Shard) -> SavedState:
        return self._states[0] if shard.group is None else self._homes[shard.group][0]

    @contextmanager
    def _my_turn(self) -> Iterator[None]:
        with self._turn, torch.no_grad(), torch.accelerator.device_index(self._device):
            yield


def _optimizers_with_all_state(given: Any) -> list[torch.optim.Optimizer]:
    found = checked_optimizers_in(given)
    for wrapper in given if isinstance(given, list | tuple) else [given]:
        own_state = vars(wrapper).get("state")
        if own_state and not any(own_state is optimizer.state for optimizer in found):
            raise CheckpointError(f"{type(wrapper).__name__} has state of its own, which a checkpoint cannot hold")
    return found
