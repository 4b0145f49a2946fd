"""Mixing the sources into global batches, and giving each rank its rows."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.prefetch import prefetched
from sharded_sf.pretrain.data.source import OutOfData, Source
from sharded_sf.pretrain.data.stream import Stream
from sharded_sf.ranks import Ranks

log = logging.getLogger(__name__)

_BATCHES_AHEAD = 4


@dataclass
class TokenBatch:
    tokens: np.ndarray  # a row for each sequence, one token longer than the context
    number: int  # from 1, with the skipped batches counted
    position: Any  # where the sources stand after this batch, as JSON
    size: int  # the tokens that all ranks together train on


class Mixture:
    """The series of global batches, which does not depend on the number of ranks."""

    def __init__(self, config: TrainConfig, sources: Sequence[Source]) -> None:
        self.config, self.sources = config, sources
        weights = np.array([source.weight for source in config.data.mix])
        self.shares = weights / weights.sum()

    def batches(self, after: int = 0, position: Any = None) -> Generator[TokenBatch, None, None]:
        """Yield this rank's rows of the batches that follow batch number `after`, which ended at `position`."""
        if not any(isinstance(source, Stream) for source in self.sources):
            yield from prefetched(self._read(cluster.rank(), cluster.size(), after, position), _BATCHES_AHEAD)
            return
        # Rank 0 alone reads a stream, so the files need not divide among the ranks.
        with closing(prefetched(self._read(0, 1, after, position), _BATCHES_AHEAD)) as whole:
            while batch := Ranks().deal(lambda: _split(next(whole, None))):
                yield batch

    def _read(self, rank: int, ranks: int, after: int, position: Any) -> Iterator[TokenBatch]:
        position = position or [{"drawn": 0, "at": None} for _ in self.sources]
        drawn = np.array([each["drawn"] for each in position])
        for source, each in zip(self.sources, position, strict=True):
            source.seek(each["at"])
        for number in count(after + 1):
            size = self.config.batch_tokens_at(number)
            sequences = size // self.config.context
            rows = slice(rank * sequences // ranks, (rank + 1) * sequences // ranks)
            try:
                tokens = self._draw(drawn, sequences, rows)
            except OutOfData as source_name:
                log.info("%s cannot fill batch %d, and data.repeat is false", source_name, number)
                return
            if not any(first <= number <= last for first, last in self.config.skip_batches):
                places = zip(drawn.tolist(), self.sources, strict=True)
                yield TokenBatch(tokens, number, [{"drawn": n, "at": source.tell()} for n, source in places], size)

    def _draw(self, drawn: np.ndarray, sequences: int, rows: slice) -> np.ndarray:
        """Draw some rows of the next batch, and add each source's sequences in the whole batch to `drawn`."""
        # A source's nth sequence is due at n / share. Taking the earliest holds the shares at every step.
        due = (drawn[:, None] + np.arange(sequences) + 0.5) / self.shares[:, None]
        owners, offsets = np.divmod(np.argsort(due, axis=None, kind="stable")[:sequences], sequences)
        tokens = np.empty((len(owners[rows]), self.config.context + 1), np.int32)
        for index, source in enumerate(self.sources):
            if taken := int(np.count_nonzero(owners == index)):
                own = owners[rows] == index
                tokens[own] = source.read(int(drawn[index]), taken, offsets[rows][own])
                drawn[index] += taken
        return tokens


def _split(batch: TokenBatch | None) -> list[TokenBatch | None]:
    if batch is None:
        return [None] * cluster.size()
    return [replace(batch, tokens=rows) for rows in np.split(batch.tokens, cluster.size())]
