"""Pieces: the one description of sharding that engines, checkpoints and statistics share."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self


class Block(NamedTuple):
    """A box of a tensor whose elements follow one another in a piece, from the piece's element `first`."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    first: int

    def common(self, other: Self) -> list[range]:
        """Return the indices, in each dimension, that both blocks hold."""
        sides = zip(self.offset, self.size, other.offset, other.size, strict=True)
        return [range(max(a, b), min(a + a_size, b + b_size)) for a, a_size, b, b_size in sides]


@dataclass(frozen=True, slots=True)
class Piece:
    """Elements `start` to `stop`, in row-major order, of a box inside a named tensor.

    A ZeRO partition holds a flat range of the whole box, a DTensor shard holds all of a smaller box,
    and a replica holds all of the whole box.
    """

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    start: int
    stop: int

    @classmethod
    def flat(cls, name: str, shape: tuple[int, ...], start: int, stop: int) -> Self:
        return cls(name, shape, (0,) * len(shape), shape, start, stop)

    @classmethod
    def box(cls, name: str, shape: tuple[int, ...], offset: tuple[int, ...], size: tuple[int, ...]) -> Self:
        return cls(name, shape, offset, size, 0, prod(size))

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> Self:
        return cls.flat(name, shape, 0, prod(shape))

    @property
    def numel(self) -> int:
        return self.stop - self.start

    @property
    def position(self) -> int:
        """The row-major index of the box's corner in the whole tensor, plus `start`."""
        corner = 0
        for extent, offset in zip(self.shape, self.offset, strict=True):
            corner = corner * extent + offset
        return corner + self.start

    @property
    def span(self) -> tuple[int, int]:
        """The shortest flat range of the whole tensor that holds this piece."""
        if self.size == self.shape or not self.numel:
            return self.start, self.stop
        return self._index_in_tensor(self.start), self._index_in_tensor(self.stop - 1) + 1

    @property
    def is_flat(self) -> bool:
        return self.size == self.shape

    def simplified(self) -> Self:
        """Return the same elements as a flat range if they are one, as a shard of whole rows is."""
        if self.is_flat:
            return self
        low, high = self.span
        return self.flat(self.name, self.shape, low, high) if high - low == self.numel else self

    def part(self, start: int, stop: int) -> Self:
        """This piece's own elements `start` to `stop`, cut off at its end like a slice."""
        start, stop = min(self.start + start, self.stop), min(self.start + stop, self.stop)
        return type(self)(self.name, self.shape, self.offset, self.size, start, stop)

    def renamed(self, name: str) -> Self:
        return type(self)(name, self.shape, self.offset, self.size, self.start, self.stop)

    def count_before(self, index: int) -> int:
        """Return how many of the piece's elements come before a row-major index of the whole tensor."""
        if self.is_flat:
            return min(max(index - self.start, 0), self.numel)
        return bisect_left(range(self.start, self.stop), index, key=self._index_in_tensor)

    def blocks(self) -> Iterator[Block]:
        """Yield the piece as boxes, in order: the rest of a row, whole rows, the start of a row, and so on."""
        if not self.size and self.numel:
            yield Block((), (), 0)
            return
        at = self.start
        while at < self.stop:
            index = self._index_in_box(at)
            dim, stride = 0, prod(self.size[1:])
            while at % stride or stride > self.stop - at:
                dim += 1
                stride //= self.size[dim]
            count = min(self.size[dim] - index[dim], (self.stop - at) // stride)
            offset = tuple(corner + i for corner, i in zip(self.offset, index, strict=True))
            yield Block(offset, (1,) * dim + (count, *self.size[dim + 1 :]), at - self.start)
            at += count * stride

    def overlap(self, other: Self) -> int:
        """Return how many elements two pieces of one tensor share."""
        if self.is_flat and other.is_flat:
            return max(0, min(self.stop, other.stop) - max(self.start, other.start))
        return sum(prod(map(len, a.common(b))) for a in self.blocks() for b in other.blocks())

    def _index_in_box(self, element: int) -> list[int]:
        index = []
        for extent in reversed(self.size):
            element, remainder = divmod(element, extent)
            index.append(remainder)
        return index[::-1]

    def _index_in_tensor(self, element: int) -> int:
        flat = 0
        for extent, corner, i in zip(self.shape, self.offset, self._index_in_box(element), strict=True):
            flat = flat * extent + corner + i
        return flat
