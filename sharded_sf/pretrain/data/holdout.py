"""Choosing the text to validate on, and remembering it so that training can leave it out."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from sharded_sf.pretrain.data.documents import Passage, SourcePart, read_documents
from sharded_sf.pretrain.data.tokenizer import Tokenizer

HOLD_OUT_ONE_IN = 10
WHOLE = sys.maxsize

_SHORT_REST, _LONG_REST = 1 << 12, 1 << 18


def digest_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.strip().encode())


@dataclass
class Holdout:
    """The text that validation reads."""

    packed: list[np.ndarray] = field(default_factory=list)
    tokens: int = 0
    unused_tokens: int = 0  # the end of the last document, past the budget
    characters: dict[int, int] = field(default_factory=dict)  # held from a passage's start, by its digest

    def add(self, passage: Passage, tokens: np.ndarray, budget: int, characters: int = WHOLE) -> None:
        self.characters[digest_of(passage.text)] = characters
        self.packed.append(tokens[: budget - self.tokens])
        self.tokens += len(self.packed[-1])
        self.unused_tokens = len(tokens) - len(self.packed[-1])


def from_own_parts(parts: Sequence[SourcePart], tokenizer: Tokenizer, budget: int) -> Holdout:
    """Take the start of files, or of a split, that are meant for validation."""
    holdout = Holdout()
    for passage, _ in read_documents(parts):
        holdout.add(passage, tokenizer.pack_passages([passage]), budget)
        if holdout.tokens == budget:
            break
    return holdout


def from_training_parts(parts: Sequence[SourcePart], tokenizer: Tokenizer, budget: int) -> Holdout:
    """Take every tenth document up to the budget. Of a document that is too long, take only the start."""
    holdout, size = Holdout(), _SourceSize(parts)
    taken = 0  # characters of the present document
    for passage, is_running_text in _every_tenth(parts):
        taken = 0 if passage.starts else taken
        length, tokens = len(passage.text), tokenizer.pack_passages([passage])
        within_share = size.up_to(HOLD_OUT_ONE_IN * (taken + length)) // HOLD_OUT_ONE_IN - taken
        within_budget = length * (budget - holdout.tokens) // len(tokens)
        wanted = min(within_share, within_budget)
        if wanted < length and (is_running_text or not _remainder_is_negligible(length - wanted, size)):
            head = _head_within(passage.text[: max(wanted, 1)], budget - holdout.tokens, tokenizer)
            holdout.add(passage, tokenizer.pack_passages([head]), budget, len(head.text))
            break
        holdout.add(passage, tokens, budget)
        taken += length
        if holdout.tokens == budget:
            break
    return holdout


class _SourceSize:
    """Counts a source's characters, reading no further than each question needs."""

    def __init__(self, parts: Sequence[SourcePart]) -> None:
        self._passages, self._counted = read_documents(parts), 0

    def up_to(self, limit: int) -> int:
        while self._counted < limit and (found := next(self._passages, None)):
            self._counted += len(found[0].text)
        return min(self._counted, limit)


def _every_tenth(parts: Sequence[SourcePart]) -> Iterator[tuple[Passage, bool]]:
    number = -1
    for passage, after in read_documents(parts):
        number += passage.starts
        if number % HOLD_OUT_ONE_IN == 0:
            yield passage, parts[after.part].is_running_text


def _remainder_is_negligible(rest: int, size: _SourceSize) -> bool:
    """Tell whether the rest of a record is so little of the source that the record had better stay in one piece."""
    enough = rest * (HOLD_OUT_ONE_IN if rest <= _SHORT_REST else 100)
    return rest <= _LONG_REST and size.up_to(enough) == enough


def _head_within(text: str, budget: int, tokenizer: Tokenizer) -> Passage:
    while True:
        head = Passage(text, ends=False)
        count = len(tokenizer.pack_passages([head]))
        if count <= budget:
            return head
        text = text[: len(text) * budget // count]
