"""A source of text, divided into documents to train on and documents to validate on."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from sharded_sf.pretrain.config import SourceConfig
from sharded_sf.pretrain.data import fingerprint, holdout, locate
from sharded_sf.pretrain.data.documents import BEGINNING, Bookmark, Passage, read_documents
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import DataError

log = logging.getLogger(__name__)

BLOCK_CHARACTERS = 4 << 20
_SPOT_CHECKS = 8


class Corpus:
    """Validation takes every tenth document until it has enough, unless it has files or a split of its own.

    Training leaves out every document with the same text as one of those, wherever it stands.
    """

    def __init__(self, source: SourceConfig, tokenizer: Tokenizer, validation_tokens: int) -> None:
        assert source.path is not None
        self.path = source.path
        self.files: list[Path] = []
        self.remarks: list[str] = []  # on how it is read, for the message that refuses a resume
        if locate.is_dataset(source.path):
            self._parts = locate.dataset_parts(source, source.split)
            if source.validation_split:
                validation_parts = locate.dataset_parts(source, source.validation_split)
            else:
                validation_parts = locate.file_parts(locate.find_validation_files(source), source)
        else:
            self.files, validation_files, self.remarks = locate.find_split(source)
            self._parts = locate.file_parts(self.files, source)
            validation_parts = locate.file_parts(validation_files, source)

        if validation_parts:
            held = holdout.from_own_parts(validation_parts, tokenizer, validation_tokens)
        else:
            held = holdout.from_training_parts(self._parts, tokenizer, validation_tokens)
        if held.tokens < 2:
            where = validation_parts[0] if validation_parts else self.path
            raise DataError(f"{where} holds {'too little' if held.packed else 'no'} text to validate on")
        self.validation, self.held_out = np.concatenate(held.packed), held.characters
        self._log_holdout(held, is_apart=bool(validation_parts))
        self._has_running_text = any(part.is_running_text for part in self._parts)
        if self._has_running_text:
            self.remarks.append("text files are read whole, with all their newlines")
        if set(self.held_out.values()) != {holdout.WHOLE}:
            self.remarks.append("only the start of a long document is held out")
        self._has_counted = False

    def _log_holdout(self, held: holdout.Holdout, *, is_apart: bool) -> None:
        if is_apart:
            log.info("%s: validation reads %d tokens of its own split or files", self.path, held.tokens)
        else:
            message = "%s: %d tokens are held out for validation, and %d at the end of its last document are dropped"
            log.info(message, self.path, held.tokens, held.unused_tokens)

    def fingerprint(self) -> str:
        # These reads also find a wrong column in a later file now, and not in a week.
        spots = self._parts[:: len(self._parts) // _SPOT_CHECKS + 1]
        openings = [[passage.text for passage, _ in islice(read_documents([part]), 1)] for part in spots]
        content = [len(self._parts), openings, fingerprint.of_files(self.files), sorted(self.held_out)]
        cuts = sorted(item for item in self.held_out.items() if item[1] != holdout.WHOLE)
        return fingerprint.of_value([*content, cuts] if cuts or self._has_running_text else content)

    def blocks(self, start: Bookmark = BEGINNING) -> Iterator[tuple[list[Passage], Bookmark]]:
        """Yield the training text in lists of about `BLOCK_CHARACTERS`, each with the place after it."""
        passages, characters, end = [], 0, start
        for passage, after in self._training_passages(start):
            passages.append(passage)
            characters, end = characters + len(passage.text), after
            if characters >= BLOCK_CHARACTERS:
                yield passages, end
                passages, characters = [], 0
        if passages:
            yield passages, end
        if end == BEGINNING:
            raise DataError(f"{self.path} has no text to train on, beside what is held out for validation")

    def _training_passages(self, start: Bookmark) -> Iterator[tuple[Passage, Bookmark]]:
        counts: Counter[str] = Counter()
        next_report = 1 << 24  # a long run may never finish a pass, so the counts are also logged on the way
        for passage, after in read_documents(self._parts, start, counts):
            held = min(self.held_out.get(holdout.digest_of(passage.text), 0), len(passage.text))
            counts["held"] += held
            counts["read"] += len(passage.text)
            if counts["read"] >= next_report:
                self._log_counts(counts, "so far")
                next_report *= 4
            if held < len(passage.text):
                yield (Passage(passage.text[held:], True, passage.ends) if held else passage), after
        self._log_counts(counts, "in all" if start == BEGINNING else "since the resume")
        self._has_counted = start == BEGINNING or self._has_counted

    def _log_counts(self, counts: Counter[str], when: str) -> None:
        if not self._has_counted:
            message = "%s: of %d characters read %s, training left out %d that validation has; blank documents: %d"
            log.info(message, self.path, counts["read"], when, counts["held"], counts["blank"])
