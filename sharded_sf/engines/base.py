"""What optimizers and checkpoints need to know about the engine that trains a model."""

# ruff: noqa: B027 (the empty methods are defaults)

import weakref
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
    replicas_agree: bool = False  # whether they are known to get the same gradients, and so can share work on those


class Engine(ABC):
    """How a model and its optimizer are spread over the ranks.

    Under sharding, every rank must call the same methods in the same order.
    """

    sharded = False  # whether ranks hold different pieces
    owns_groups = False  # whether the engine has put tensors of its own in the optimizer's groups
    switches_together = False  # whether no rank can go between x and y without the others

    def __init__(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.module = module  # without wrappers, as is the optimizer
        self._optimizer = weakref.ref(optimizer)  # the model's hooks lead here, and must not keep it alive

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @abstractmethod
    def shards(self) -> list[Shard]:
        """Return the tensors that the optimizer steps."""

    @abstractmethod
    def unstepped_shards(self) -> list[Shard]:
        """Return the rest of the model's `state_dict()`: buffers, and weights that the optimizer does not have."""

    @abstractmethod
    def ties(self) -> dict[str, str]:
        """Return the further names of shared tensors, each with the name that the pieces use."""

    def gradient_holders(self, stepped: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the tensors in which autograd leaves the gradients of those that the optimizer steps."""
        return stepped

    def release(self) -> None:
        """Drop gathered copies of the weights, so that the shards are all there is."""

    def publish(self) -> None:
        """Make the next forward pass use what the shards now hold."""

    def take_loaded_weights(self) -> None:
        """Bring into the shards what `load_state_dict` has put in the model's copies of them."""

    def check_unchanged(self) -> None:
        """Raise if another engine has taken the model over since this one was described."""

    def counters(self) -> dict[str, Any]:
        """Return the engine's own progress, such as its loss scale, as JSON."""
        return {}

    def load_counters(self, counters: dict[str, Any]) -> None:
        """Take what applies from the `counters()` of any engine."""

    def adopt(self) -> None:
        """Set the engine up for one of our optimizers, when that attaches itself."""

    def fuse_step(self, wanted: bool) -> None:
        """Where that is possible, do the engine's work around a step in the optimizer's kernel, or stop doing so."""

    @contextmanager
    def uncounted_step(self) -> Iterator[None]:
        """Inside this block, the engine's step neither clips nor advances any counter or schedule."""
        yield

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Inside this block, shards may be written. Afterwards the model keeps no stale copy of a weight."""
        self.release()
        self._wait_for_device()  # for queued copies out of offloaded shards
        yield
        self.publish()
        self._wait_for_device()  # engines gather on streams of their own, which would not wait

    def _wait_for_device(self) -> None:
        if self.sharded and torch.accelerator.is_available():
            torch.accelerator.synchronize()

    def sum_over_shards(self, values: torch.Tensor) -> torch.Tensor:
        """Return the sum over the ranks if they hold different pieces, and otherwise `values`."""
        if not self.sharded:
            return values
        # Offloaded state is on the host, which NCCL cannot reduce.
        on_host = "gloo" in dist.get_backend()
        summed = values.to(values.device if on_host else torch.accelerator.current_accelerator(), copy=True)
        dist.all_reduce(summed)
        return summed.to(values.device)
