"""Choosing which data file's header to read next, so that a rank of a large job opens only a few."""

from bisect import bisect_left
from collections.abc import Iterable
from math import prod

from sharded_sf.pieces import Piece


class FileSearch:
    """Guesses where wanted pieces lie, from the pieces in the headers that have been read.

    A save lists its files in the order of their pieces, and a tensor's pieces are about equally long. A wrong guess
    only costs time: every file is offered in the end.
    """

    def __init__(self, files: int, start: int) -> None:
        self._unread, self._start = list(range(files)), start
        self._openers = [0, start] if start else [0]  # the first file has the buffers, and the start of most tensors
        self._guesses: dict[str, tuple[int, int]] = {}  # by tensor: how far off the best clue was, and the file

    def __bool__(self) -> bool:
        return bool(self._unread)

    def note(self, file: int, stored: Piece, wanted: Iterable[Piece]) -> None:
        """Take a stored piece of a tensor as a clue to where the wanted pieces of that tensor are."""
        low, high = stored.span
        for wanted_low, wanted_high in (piece.span for piece in wanted if piece.numel and stored.numel):
            distance = max(0, wanted_low - high + 1, low - wanted_high + 1)
            # A piece at an end of its tensor may be a mere sliver, and then says little about the others' length.
            is_next_door = not distance and (low == 0 or high == prod(stored.shape))
            clue = distance, file + (0 if is_next_door else ((wanted_low + wanted_high) // 2 - low) // (high - low))
            self._guesses[stored.name] = min(clue, self._guesses.get(stored.name, clue))

    def next_file(self, missing_tensor: str) -> int:
        """Return the unread file that most likely holds a wanted piece of this tensor."""
        _, guess = self._guesses.get(missing_tensor) or min(self._guesses.values(), default=(0, self._start))
        guess = self._openers.pop() if self._openers else guess
        after = bisect_left(self._unread, guess)
        neighbours = [place for place in (after, after - 1) if 0 <= place < len(self._unread)]
        return self._unread.pop(min(neighbours, key=lambda place: abs(self._unread[place] - guess)))
