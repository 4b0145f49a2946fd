"""Which part of a run each rank writes."""

from collections.abc import Iterator, Mapping

import numpy as np

from sharded_sf.checkpoint.live import LiveRun
from sharded_sf.engines.base import Shard
from sharded_sf.format.arrays import Read, empty
from sharded_sf.format.header import FileEntry
from sharded_sf.format.manifest import Manifest
from sharded_sf.format.parallel import JOB_BYTES, for_each, parts
from sharded_sf.pieces import Piece

MOST_WRITERS = 8  # among the replicas of a piece. At a load, every replica opens the files of them all.
_SMALLEST_SHARE = 1 << 16  # elements; writers take turns at smaller tensors, rather than split them


def share_of(live: LiveRun, manifest: Manifest) -> Iterator[tuple[Piece, Mapping[str, str]]]:
    """Yield what this rank writes, with its slots. Writers split a large piece, and take turns at small ones."""
    for turn, name in enumerate(sorted(live.held)):
        for shard, span in live.held[name]:
            if shard.replica in (writers := _writers_of(shard)):
                width = max(_SMALLEST_SHARE, -(-span.piece.numel // len(writers)))
                first_writer = turn if span.piece.numel < _SMALLEST_SHARE * len(writers) else 0
                start = (writers.index(shard.replica) - first_writer) % len(writers) * width
                yield span.piece.part(start, start + width), manifest.tensors[name].slots


def writing_replica(live: LiveRun) -> int | None:
    """Return which replica of the model's largest tensor this rank holds, or None if that replica writes none of it."""
    largest = max(live.shards, key=lambda shard: shard.tensor.numel(), default=None)
    return largest.replica if largest and largest.replica in _writers_of(largest) else None


def _writers_of(shard: Shard) -> range:
    """Return the replicas that write a shard.

    The writers are spread over the replicas, so that they lie on different nodes.
    """
    return range(0, shard.replicas, -(-shard.replicas // MOST_WRITERS))


def copy_to_host(entries: list[FileEntry], read: Read) -> Read:
    """Copy the entries now, and return a function that reads the copies."""
    copies: dict[tuple[str, str], list[tuple[Piece, np.ndarray]]] = {}
    for _, slot, piece, dtype in entries:
        copies.setdefault((piece.name, slot), []).append((piece, empty(piece.numel, dtype)))

    def view(slot: str, part: Piece) -> np.ndarray:
        piece, values = next(pair for pair in copies[part.name, slot] if pair[0].overlap(part))
        return values[piece.count_before(part.span[0]) :][: part.numel]

    jobs = ((entry.slot, part) for entry in entries for part in parts(entry.piece, JOB_BYTES // 4))
    for_each(lambda job: np.copyto(view(*job), read(*job), casting="no"), jobs)
    return view
