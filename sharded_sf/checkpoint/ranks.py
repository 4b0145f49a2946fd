"""How ranks agree. Every collective of a save or a load is here."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from sharded_sf.format.errors import CheckpointError, some_of

T = TypeVar("T")

_background_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Ranks:
    """All the ranks of the job, or this process alone."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        alone = not (dist.is_available() and dist.is_initialized())
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())

    def for_background(self) -> "Ranks":
        """The same ranks on a group of their own, which a thread may use while training goes on."""
        if self.size == 1:
            return self
        if dist.group.WORLD not in _background_groups:
            _background_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        return Ranks(_background_groups[dist.group.WORLD])

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. For small values only."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        holder = [value]
        if self.size > 1:
            dist.broadcast_object_list(holder, src=0, group=self.group)
        return holder[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave the block at once, and all raise if any did. It must hold no collective."""
        failure, message = None, ""
        try:
            yield
        except Exception as error:
            failure = error
            message = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        # A message can be long and the ranks many, so only the first one's is sent.
        failed = [rank for rank, flag in enumerate(self.gather(failure is not None)) if flag]
        if not failed:
            return
        if self.size > 1:
            holder = [message]
            dist.broadcast_object_list(holder, src=failed[0], group=self.group)
            message = f"{holder[0]} (on rank {some_of(failed)} of {self.size})"
        raise CheckpointError(message) from failure
