"""Reading any piece of any slot from a checkpoint in either layout, with every byte checked."""

import os
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sharded_sf.format.arrays import as_bytes, copy_overlap, empty
from sharded_sf.format.errors import CheckpointError, naming_errors
from sharded_sf.format.file_search import FileSearch
from sharded_sf.format.header import CHECKSUM_BYTES, StoredPiece, chunk_checksums, read_header
from sharded_sf.format.layouts import rank_file_name
from sharded_sf.format.manifest import MANIFEST, Manifest, StrPath, checksum, open_regular, read_manifest
from sharded_sf.format.parallel import JOB_BYTES
from sharded_sf.pieces import Piece

Box = tuple[tuple[int, ...], tuple[int, ...]]
# The slots to read, by tensor name and slot, each with pieces that do not overlap.
Wanted = Mapping[tuple[str, str], Sequence[Piece]]


class _PieceRow(NamedTuple):
    """A stored piece as integers alone: there can be millions."""

    low: int  # the piece's span
    high: int
    box: int
    start: int
    stop: int
    file: int
    at: int
    first_checksum: int


def everything(manifest: Manifest) -> Wanted:
    tensors = manifest.tensors.items()
    return {(name, slot): [Piece.whole(name, info.shape)] for name, info in tensors for slot in info.slots}


def read_companions(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    contents = {}
    for name, info in manifest.companions.items():
        with naming_errors(folder / info.file), open_regular(folder / info.file) as file:
            contents[name] = file.read(info.size + 1)
            if checksum(contents[name]) != info.hash:
                raise CheckpointError("the checksum does not match: the file is damaged or was edited")
    return contents


class Reader:
    """Finds the wanted pieces in the files' headers, and makes sure that each element is there just once.

    With `wanted`, headers are read only until all is found, beginning with the file of rank `like_rank[0]` of
    `like_rank[1]`, or the one in its place: a rank of a large job opens a few files. Without it, every header is read.
    """

    def __init__(
        self,
        path: StrPath,
        manifest: Manifest | None = None,
        wanted: Wanted | None = None,
        like_rank: tuple[int, int] = (0, 1),
    ) -> None:
        self.folder = Path(path)
        self.manifest = manifest or read_manifest(path)
        self._files = list(self.manifest.files)
        self._boxes: list[Box] = []
        self._box_numbers: dict[Box, int] = {}
        self._checksums = bytearray()
        start = self._file_of(*like_rank)
        found = self._search(everything(self.manifest) if wanted is None else wanted, wanted is None, start)
        self._rows = {key: self._sorted_and_apart(*key, found.pop(key)) for key in list(found)}

    def read(self, slot: str, piece: Piece, out: np.ndarray | None = None) -> np.ndarray:
        """Return the elements of a piece that lies within what was wanted."""
        if out is None:
            out = empty(piece.numel, self.manifest.tensors[piece.name].slots[slot])
        if piece.numel:
            piece = piece.simplified()
            low, high = piece.span
            rows = self._rows[piece.name, slot]
            for row in rows[(rows[:, 0] < high) & (rows[:, 1] > low)].tolist():
                self._read_from(_PieceRow(*row), slot, piece, out)
        return out

    def _file_of(self, rank: int, ranks: int) -> int:
        name = rank_file_name(self.manifest.save_id, rank)
        if ranks == self.manifest.ranks and name in self.manifest.files:
            return self._files.index(name)
        return (2 * rank + 1) * len(self._files) // (2 * ranks)

    def _search(self, wanted: Wanted, exhaustive: bool, start: int) -> dict[tuple[str, str], array]:
        missing = {key: count for key, pieces in wanted.items() if (count := sum(p.numel for p in pieces))}
        found: dict[tuple[str, str], array] = defaultdict(lambda: array("q"))
        search = FileSearch(len(self._files), start)
        while search and (missing or exhaustive):
            most_missed, _ = max(missing, key=missing.__getitem__) if missing and not exhaustive else ("", "")
            file = search.next_file(most_missed)
            for stored in read_header(self.folder, self._files[file], self.manifest):
                key = stored.piece.name, stored.slot
                if not exhaustive:
                    search.note(file, stored.piece, wanted.get(key, ()))
                if shared := sum(map(stored.piece.overlap, wanted.get(key, ()))):
                    found[key].extend(self._row(stored, file))
                    if left := missing.pop(key, 0) - shared:
                        missing[key] = left
        for (name, slot), count in missing.items():
            if count > 0:
                raise CheckpointError(f"{self.folder / MANIFEST}: no file has {count} elements of {name}.{slot}")
        return found

    def _row(self, stored: StoredPiece, file: int) -> _PieceRow:
        piece, first_checksum = stored.piece, len(self._checksums)
        self._checksums += stored.checksums
        box = self._box_numbers.setdefault((piece.offset, piece.size), len(self._boxes))
        if box == len(self._boxes):
            self._boxes.append((piece.offset, piece.size))
        return _PieceRow(*piece.span, box, piece.start, piece.stop, file, stored.at, first_checksum)

    def _piece(self, name: str, row: _PieceRow) -> Piece:
        return Piece(name, self.manifest.tensors[name].shape, *self._boxes[row.box], row.start, row.stop)

    def _sorted_and_apart(self, name: str, slot: str, numbers: array) -> np.ndarray:
        rows = np.frombuffer(numbers, np.int64).reshape(-1, len(_PieceRow._fields))
        rows = rows[np.argsort(rows[:, 0])]
        if (rows[1:, 0] < rows[:-1, 1]).any():  # spans interleave, as those of columns rightly do
            open_rows: list[_PieceRow] = []
            for row in map(_PieceRow._make, rows.tolist()):
                open_rows = [other for other in open_rows if other.high > row.low]
                for other in open_rows:
                    if self._piece(name, row).overlap(self._piece(name, other)):
                        files = f"{self.folder / self._files[other.file]} and {self._files[row.file]}"
                        raise CheckpointError(f"{files} hold the same elements of {name}.{slot}")
                open_rows.append(row)
        return rows

    def _read_from(self, row: _PieceRow, slot: str, target: Piece, out: np.ndarray) -> None:
        """Copy what one stored piece has of `target`. Only whole chunks can be checked, so only they are read."""
        stored, width = self._piece(target.name, row), self.manifest.chunk_bytes // out.itemsize
        low, high = target.span
        first, last = stored.count_before(low) // width, -(-stored.count_before(high) // width)
        most = max(1, JOB_BYTES // self.manifest.chunk_bytes)
        for number in range(first, last, most):
            chunks = stored.part(number * width, min(number + most, last) * width)
            if stored.is_flat and target.is_flat and low <= chunks.start and chunks.stop <= high:
                self._read_chunks(row, number, out[chunks.start - low : chunks.stop - low], slot, target.name)
            elif chunks.overlap(target):
                self._read_chunks(row, number, values := np.empty(chunks.numel, out.dtype), slot, target.name)
                copy_overlap(chunks, values, target, out)

    def _read_chunks(self, row: _PieceRow, first: int, out: np.ndarray, slot: str, name: str) -> None:
        path, size, data = self.folder / self._files[row.file], self.manifest.chunk_bytes, as_bytes(out).data
        with naming_errors(path):
            _read_exactly(path, data, row.at + first * size)
            found = chunk_checksums(data, size)
            if not self._checksums.startswith(found, row.first_checksum + first * CHECKSUM_BYTES):
                raise CheckpointError(f"the data of {name}.{slot} is damaged (wrong checksum)")


def _read_exactly(path: Path, data: memoryview, at: int) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while data:
            if not (count := os.preadv(descriptor, [data], at)):
                raise CheckpointError("the file is cut short")
            data, at = data[count:], at + count
    finally:
        os.close(descriptor)
