"""Tokens that can be read at any place: shards, flat files, and the default text."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import numpy as np

from sharded_sf.pretrain.data.shuffle import shuffled
from sharded_sf.pretrain.data.source import Source
from sharded_sf.pretrain.data.token_formats import TokenFileLayout
from sharded_sf.pretrain.errors import DataError, TokenError

_MOST_OPEN_FILES = 512  # each map holds a file descriptor, of which a process often gets 1,024
_ORDER_AHEAD = 1 << 14


class Tokens(Protocol):
    def __len__(self) -> int: ...

    def rows(self, starts: Sequence[int], length: int) -> np.ndarray:
        """Return a row of `length` tokens from each start."""


@dataclass
class TokenArray:
    array: np.ndarray

    def __len__(self) -> int:
        return len(self.array)

    def rows(self, starts: Sequence[int], length: int) -> np.ndarray:
        return self.array[np.array(starts, np.int64)[:, None] + np.arange(length)]


class TokenFiles:
    """Memory-mapped files, read as if they were one."""

    def __init__(self, layouts: Sequence[TokenFileLayout], vocabulary_size: int) -> None:
        self._layouts = [layout for layout in layouts if layout.tokens]
        self._vocabulary_size = vocabulary_size
        self._maps: dict[int, np.ndarray] = {}
        self._starts = [0, *accumulate(layout.tokens for layout in self._layouts)]
        # Unsigned and wide enough, so that a negative or huge id fails the check in `rows`.
        self._row_type = np.uint64 if any(layout.dtype.itemsize == 8 for layout in layouts) else np.uint32

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, starts: Sequence[int], length: int) -> np.ndarray:
        rows = np.empty((len(starts), length), self._row_type)
        for row, start in enumerate(starts):
            filled = 0
            while filled < length:
                piece = self._rest_of_file(start + filled)[: length - filled]
                rows[row, filled : filled + len(piece)] = piece
                filled += len(piece)
        if rows.max(initial=0) >= self._vocabulary_size:
            row, column = divmod(int(rows.argmax()), length)
            position = starts[row] + column
            layout = self._layouts[self._file_at(position)]
            raise TokenError(
                f"{layout.path} holds the token {self._rest_of_file(position)[0]} when read as {layout.dtype}, but "
                f"the tokenizer has only {self._vocabulary_size}: check data.tokenizer and token_dtype"
            )
        return rows.astype(np.uint32, copy=False)

    def _file_at(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position) - 1

    def _rest_of_file(self, position: int) -> np.ndarray:
        index = self._file_at(position)
        if index not in self._maps:
            if len(self._maps) == _MOST_OPEN_FILES:
                self._maps.popitem()
            self._maps[index] = self._layouts[index].map()
        return self._maps[index][position - self._starts[index] :]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_maps": {}}


@dataclass(kw_only=True)
class TokenWindows(Source):
    """Cuts the first `training_tokens` into sequences, and visits each once an epoch, in a random order."""

    tokens: Tokens
    training_tokens: int
    _ahead: tuple[int, np.ndarray] = field(default_factory=lambda: (0, np.empty(0, np.int64)))

    def __post_init__(self) -> None:
        self._windows = self.training_tokens // self.order.length
        if not self._windows:
            raise DataError(
                f"{self.name} has {self.training_tokens} tokens to train on, and one sequence needs {self.order.length}"
            )

    def read(self, first: int, count: int, wanted: np.ndarray) -> np.ndarray:
        epoch = (first + count - 1) // self._windows
        if epoch > 0 and (not self.order.repeat or epoch > (first - 1) // self._windows):
            self._start_again(epoch)
        starts = self._windows_at(first, count)[wanted] * self.order.length
        return self.tokens.rows(starts.tolist(), self.order.length)

    def _windows_at(self, first: int, count: int) -> np.ndarray:
        # Shuffling costs much the same for a few indices as for thousands, so it is done ahead.
        start, windows = self._ahead
        if not start <= first <= start + len(windows) - count:
            epochs, indices = np.divmod(first + np.arange(max(count, _ORDER_AHEAD)), self._windows)
            start, windows = self._ahead = first, shuffled(indices, self._windows, self.order.seed, epochs)
        return windows[first - start : first - start + count]
