"""Collectives on Python objects, passed along a tree whose root is rank 0.

A rank talks only to its parent and to at most `FAN_OUT` children, so its connections do not grow with the job.
"""

import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from operator import or_
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sharded_sf.ranks.network import gloo_interface

T = TypeVar("T")

FAN_OUT = 8
_LEAST_BACKGROUND_TIMEOUT = timedelta(minutes=30)  # a thread may be waiting for another rank's slow disk

# For each default process group: the gloo group of the main thread, and that of a background thread.
_groups: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


class Ranks:
    """All the ranks of the job, or this process alone. Every rank must call the same methods in the same order."""

    def __init__(self, *, in_background: bool = False) -> None:
        alone = not (dist.is_available() and dist.is_initialized())
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self._parent = _parent_of(self.rank)
        self._children = range(FAN_OUT * self.rank + 1, min(FAN_OUT * (self.rank + 1) + 1, self.size))
        self._in_background = in_background

    def for_background(self) -> "Ranks":
        """Return the same ranks on connections of their own, which one thread may use while training goes on."""
        self.connect()
        return Ranks(in_background=True)

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        if self.size == 1:
            return value
        message = self._receive(self._parent) if self.rank else pickle.dumps(value)
        for child in self._children:
            self._send(child, message)
        return pickle.loads(message) if self.rank else value

    def reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge all the ranks' values, in no fixed order. Only rank 0's result is complete."""
        for child in self._children:
            value = merge(value, pickle.loads(self._receive(child)))
        if self.rank:
            self._send(self._parent, pickle.dumps(value))
        return value

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge all the ranks' values, and return the result on every rank."""
        return self.broadcast(self.reduce(value, merge))

    def gather(self, value: T) -> list[T]:
        """Return each rank's value on rank 0, and an empty list on the others."""
        values = self.reduce({self.rank: value}, or_)
        return [] if self.rank else [values[rank] for rank in range(self.size)]

    def on_main(self, function: Callable[[], T]) -> T:
        """Call a function on rank 0 alone. Every rank waits for it, and gets its result or its error."""
        return _raised(self.broadcast(None if self.rank else _result_or_error(function)))

    def deal(self, make_shares: Callable[[], Sequence[T]]) -> T:
        """Call a function on rank 0 alone, and give each rank its item of the result, or its error."""
        if self.rank:
            shares = pickle.loads(self._receive(self._parent))
        else:
            made = _result_or_error(make_shares)
            shares = dict(enumerate([made] * self.size if isinstance(made, Exception) else made))
        own_share = shares.pop(self.rank)
        by_child: dict[int, dict[int, Any]] = {child: {} for child in self._children}
        for rank, share in shares.items():
            ancestor = rank
            while ancestor not in by_child:
                ancestor = _parent_of(ancestor)
            by_child[ancestor][rank] = share
        for child, passed_on in by_child.items():
            self._send(child, pickle.dumps(passed_on))
        return _raised(own_share)

    def connect(self) -> None:
        """Make the connections, unless they are there. The first collective does so too."""
        world = dist.group.WORLD
        if self.size == 1 or world is None or world in _groups:
            return
        timeout = default_timeout()
        interface = gloo_interface(world.get_group_store(), is_last_rank=self.rank == self.size - 1)
        # Unless it is lazy, a gloo group opens a socket to every rank.
        with _environment({**interface, "TORCH_GLOO_LAZY_INIT": "1"}):
            _groups[world] = (
                dist.new_group(backend="gloo", timeout=timeout),
                dist.new_group(backend="gloo", timeout=max(timeout, _LEAST_BACKGROUND_TIMEOUT)),
            )
        for in_background in False, True:  # a lazy connection needs the store, which may be gone by a later first use
            Ranks(in_background=in_background).all_reduce(False, or_)

    @property
    def _group(self) -> Any:
        self.connect()
        return _groups[dist.group.WORLD][self._in_background]

    def _send(self, rank: int, message: bytes) -> None:
        dist.send(torch.tensor([len(message)], device="cpu"), rank, self._group)
        dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), rank, self._group)

    def _receive(self, rank: int) -> bytes:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        dist.recv(length, rank, self._group)
        message = bytearray(int(length))
        dist.recv(torch.frombuffer(message, dtype=torch.uint8), rank, self._group)
        return bytes(message)


def default_timeout() -> timedelta:
    """Return the time-out of the default process group. A new group does not inherit it."""
    world: Any = dist.group.WORLD
    try:
        device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
        return world._get_backend(torch.device(device or "cpu")).options._timeout
    except (AttributeError, RuntimeError):
        return world.get_group_store().timeout  # the same, unless the group was given a store of the user's


def _parent_of(rank: int) -> int:
    return (rank - 1) // FAN_OUT


def _result_or_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return error


def _raised(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Inside this block, these variables are set, unless the user has set them."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
