"""Text that is tokenized as training goes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sharded_sf.pretrain.data.corpus import Corpus
from sharded_sf.pretrain.data.documents import BEGINNING, Bookmark, Passage
from sharded_sf.pretrain.data.source import Source
from sharded_sf.pretrain.data.tokenizer import Tokenizer


class BlockRecipe(NamedTuple):
    """What a resume needs to make a block of tokens again."""

    epoch: int = 0
    number: int = 0
    start: Bookmark = BEGINNING


@dataclass(kw_only=True)
class Stream(Source):
    """Reads a block of documents at a time, shuffles them and packs them. A resume reads one block again."""

    corpus: Corpus
    tokenizer: Tokenizer
    _block: BlockRecipe = field(default_factory=BlockRecipe)
    _used: int = 0
    _tokens: np.ndarray = field(default_factory=lambda: np.empty(0))
    _upcoming: Iterator[tuple[BlockRecipe, np.ndarray]] | None = None

    def read(self, first: int, count: int, wanted: np.ndarray) -> np.ndarray:
        if self._upcoming is None:
            self._upcoming = self._blocks_from(self._block)
            self._block, self._tokens = next(self._upcoming)
        sequences = np.empty(count * self.order.length, self.tokenizer.dtype)
        filled = 0
        while filled < len(sequences):
            if self._used == len(self._tokens):
                self._block, self._tokens = next(self._upcoming)
                self._used = 0
            piece = self._tokens[self._used : self._used + len(sequences) - filled]
            sequences[filled : filled + len(piece)] = piece
            filled, self._used = filled + len(piece), self._used + len(piece)
        return sequences.reshape(count, self.order.length)[wanted]

    def tell(self) -> Any:
        epoch, number, start = self._block
        return {"epoch": epoch, "block": number, "start": list(start), "used": self._used}

    def seek(self, position: Any) -> None:
        self._upcoming, self._block, self._used = None, BlockRecipe(), 0
        if position is not None:
            self._block = BlockRecipe(position["epoch"], position["block"], Bookmark(*position["start"]))
            self._used = position["used"]

    def _blocks_from(self, block: BlockRecipe) -> Iterator[tuple[BlockRecipe, np.ndarray]]:
        while True:
            for passages, end in self.corpus.blocks(block.start):
                generator = np.random.default_rng([self.order.seed, block.number])
                yield block, self.tokenizer.pack_passages(_shuffle_documents(passages, generator))
                block = BlockRecipe(block.epoch, block.number + 1, end)
            block = BlockRecipe(block.epoch + 1, block.number)
            self._start_again(block.epoch)


def _shuffle_documents(passages: list[Passage], generator: np.random.Generator) -> list[Passage]:
    """Shuffle the whole documents. One that runs on from the block before, or into the next, keeps its place."""
    documents: list[list[Passage]] = []
    for passage in passages:
        if passage.starts or not documents:
            documents.append([])
        documents[-1].append(passage)
    first, last = int(not passages[0].starts), len(documents) - (not passages[-1].ends)
    whole = documents[first:last]
    documents[first:last] = [whole[index] for index in generator.permutation(len(whole))]
    return [passage for document in documents for passage in document]
