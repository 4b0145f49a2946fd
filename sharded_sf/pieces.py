"""Pieces: the one description of sharding that engines, checkpoints and statistics share."""

from dataclasses import dataclass
from math import prod
from typing import Self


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
