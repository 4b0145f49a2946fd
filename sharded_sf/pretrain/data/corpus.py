"""A source of text, divided into documents to train on and documents to validate on."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from sharded_sf.pretrain.config import SourceConfig
from sharded_sf.pretrain.data import fingerprint, locate
from sharded_sf.pretrain.data.documents import BEGINNING, Bookmark, read_documents
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import DataError

HOLD_OUT_ONE_IN = 10
BLOCK_CHARACTERS = 4 << 20
_SPOT_CHECKS = 8


def _digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.strip().encode())


class Corpus:
    """Validation takes every tenth document until it has enough, unless it has files or a split of its own.

    Training leaves out every document with the same text as one of those, wherever it stands.
    """

    def __init__(self, source: SourceConfig, tokenizer: Tokenizer, validation_tokens: int) -> None:
        assert source.path is not None
        self.path = source.path
        self.files: list[Path] = []
        if locate.is_dataset(source.path):
            self._parts = locate.dataset_parts(source, source.split)
            validation_files = locate.find_files(source.validation_path) if source.validation_path else []
        else:
            self.files, validation_files = locate.find_split(source)
            self._parts = locate.file_parts(self.files, source)
        if source.validation_split:
            candidates = read_documents(locate.dataset_parts(source, source.validation_split))
        elif validation_files:
            candidates = read_documents(locate.file_parts(validation_files, source))
        else:
            candidates = islice(read_documents(self._parts), 0, None, HOLD_OUT_ONE_IN)

        self.held_out: set[int] = set()
        packed, missing = [], validation_tokens
        for text, _ in candidates:
            self.held_out.add(_digest(text))
            packed.append(tokenizer.pack([text])[:missing])
            missing -= len(packed[-1])
            if not missing:
                break
        if not packed:
            raise DataError(f"{source.validation_path or source.path} holds no text")
        self.validation = np.concatenate(packed)

    def fingerprint(self) -> str:
        # These reads also find a wrong column in a later file now, and not in a week.
        spots = self._parts[:: len(self._parts) // _SPOT_CHECKS + 1]
        openings = [[text for text, _ in islice(read_documents([part]), 1)] for part in spots]
        files = fingerprint.of_files(self.files)
        return fingerprint.of_value([len(self._parts), openings, files, sorted(self.held_out)])

    def blocks(self, start: Bookmark = BEGINNING) -> Iterator[tuple[list[str], Bookmark]]:
        """The training documents in lists of about `BLOCK_CHARACTERS`, each with the place after it."""
        texts, characters, end = [], 0, start
        for text, after in read_documents(self._parts, start):
            if _digest(text) in self.held_out:
                continue
            texts.append(text)
            characters, end = characters + len(text), after
            if characters >= BLOCK_CHARACTERS:
                yield texts, end
                texts, characters = [], 0
        if texts:
            yield texts, end
        if end == BEGINNING:
            raise DataError(f"{self.path} has no text to train on, beside what is held out for validation")
