"""What optimizers and checkpoints need to know about the engine that trains a model."""

# ruff: noqa: B027 (the empty methods are defaults)

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_sf.pieces import Piece


class Span(NamedTuple):
    """A piece, and where it starts among the row-major elements of a local tensor."""

    offset: int
    piece: Piece
    dtype: torch.dtype  # the model's own, which a master weight may exceed


@dataclass(frozen=True, eq=False)
class Shard:
    """A tensor on this rank, and the pieces of the model in it. Anything between them is padding.

    Every rank lists every named tensor, if only as an empty piece.
    """

    tensor: torch.Tensor  # the key of its state in the optimizer; may be a DTensor
    spans: tuple[Span, ...]
    group: int | None = None  # its place in `param_groups`, if the optimizer has it
    # Ranks with the same pieces number themselves from 0, and the first `replicas` of them share the saving.
    # That is all of them, except for buffers: those can differ between ranks, and rank 0's count.
    replica: int = 0
    replicas: int = 1


class Engine(ABC):
    """Under sharding, every rank must call the same methods in the same order."""

    sharded = False  # whether ranks hold different pieces
    owns_groups = False  # whether the engine has put tensors of its own in the optimizer's groups

    def __init__(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.module, self.optimizer = module, optimizer  # both bare

    @abstractmethod
    def shards(self) -> list[Shard]:
        """The tensors that the optimizer steps."""

    @abstractmethod
    def fixed(self) -> list[Shard]:
        """The rest of the model's `state_dict()`: buffers, and weights that the optimizer does not have."""

    @abstractmethod
    def ties(self) -> dict[str, str]:
        """Further names of shared tensors, each with the name that the pieces use."""

    def release(self) -> None:
        """Drop gathered copies of the weights, so that the shards are all there is."""

    def publish(self) -> None:
        """Make the next forward pass use what the shards now hold."""

    def counters(self) -> dict[str, Any]:
        """The engine's own progress, such as its loss scale, as JSON."""
        return {}

    def load_counters(self, counters: dict[str, Any]) -> None:
        """Take what applies from the `counters()` of any engine."""

    def adopt(self) -> None:
        """Called once, by `attach`, to set the engine up for one of our optimizers."""

    def fuse_step(self, wanted: bool) -> None:
        """Where that is possible, do the engine's work around a step in the optimizer's kernel, or stop doing so."""

    @contextmanager
    def off_the_record(self) -> Iterator[None]:
        """Inside, the engine's step neither clips nor advances any counter or schedule."""
        yield

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Inside, shards may be written. Afterwards no stale copy of a weight is left."""
        with torch.inference_mode(False), torch.no_grad():
            self.release()
            self._wait_for_device()  # for queued copies out of offloaded shards
            try:
                yield
            finally:
                self.publish()
                self._wait_for_device()  # engines gather on streams of their own, which would not wait
                torch.clear_autocast_cache()

    def _wait_for_device(self) -> None:
        if self.sharded and torch.accelerator.is_available():
            torch.accelerator.synchronize()

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks if they hold different pieces, and otherwise `values`."""
        if not self.sharded:
            return values
        # Offloaded state is on the host, which NCCL cannot reduce.
        on_host = "gloo" in dist.get_backend()
        summed = values.to(values.device if on_host else torch.accelerator.current_accelerator(), copy=True)
        dist.all_reduce(summed)
        return summed.to(values.device)
