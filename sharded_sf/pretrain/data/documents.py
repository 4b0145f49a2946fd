"""Reading documents from files and datasets, from any place that an earlier read reached."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sharded_sf.pretrain.data.compression import CODECS, READ_ERRORS, compression_of, open_bytes
from sharded_sf.pretrain.errors import DataError

PASSAGE_CHARACTERS = 1 << 18

# Tokenizers split at a space after a word anyway, so a cut there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= )", re.DOTALL)


class Passage(NamedTuple):
    """A document, or a stretch of one that is too long to hold at once."""

    text: str
    starts: bool = True
    ends: bool = True


class ReadPosition(NamedTuple):
    """Where a read goes on: after `row` rows, lines or characters, which in a file of lines is at `byte`."""

    row: int = 0
    byte: int = 0


Rows = Iterator[tuple[object, ReadPosition]]


class SourcePart(ABC):
    """One file of a source, or one shard of a dataset."""

    row_word = "row"
    is_running_text = False  # one long text, and not a series of records

    @abstractmethod
    def _rows(self, start: ReadPosition) -> Rows: ...

    def documents(self, start: ReadPosition, counts: Counter[str]) -> Iterator[tuple[Passage, ReadPosition]]:
        """Yield each text with the place after it. Blank documents are only counted."""
        try:
            for text, place in self._rows(start):
                if isinstance(text, Passage):
                    yield text, place
                elif not isinstance(text, str | None):
                    raise self._error(place, f"expected text, but found {type(text).__name__}")
                elif text and not text.isspace():
                    yield Passage(text), place
                else:
                    counts["blank"] += 1
        except (*READ_ERRORS, ValueError, pa.ArrowException) as error:
            raise DataError(f"cannot read {self}: {error}") from None

    def _error(self, place: ReadPosition, cause: str) -> DataError:
        return DataError(f"{self}, {self.row_word} {place.row}: {cause}")

    def _cell(self, row: Mapping[str, object], column: str, place: ReadPosition) -> object:
        if column not in row:
            raise self._error(place, _no_column(column, list(row)))
        return row[column]


def _no_column(column: str, columns: Sequence[str]) -> str:
    return f"there is no column {column!r}, only {columns}; set text_column"


@dataclass
class DocumentFile(SourcePart):
    path: Path

    def __str__(self) -> str:
        return str(self.path)


@dataclass
class ParquetFile(DocumentFile):
    column: str

    def _rows(self, start: ReadPosition) -> Rows:
        with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            if self.column not in file.schema_arrow.names:
                raise DataError(f"{self}: {_no_column(self.column, file.schema_arrow.names)}")
            group_end = 0
            for group in range(file.num_row_groups):
                row, group_end = group_end, group_end + file.metadata.row_group(group).num_rows
                if group_end <= start.row:
                    continue
                for batch in file.iter_batches(1024, row_groups=[group], columns=[self.column]):
                    for text in batch.column(0).to_pylist():
                        row += 1
                        if row > start.row:
                            yield text, ReadPosition(row)


class FileOfLines(DocumentFile):
    row_word = "line"

    def _lines(self, start: ReadPosition) -> Iterator[tuple[str, ReadPosition]]:
        row, byte = start
        compressed = compression_of(self.path)  # such a file cannot be entered in the middle
        with open_bytes(self.path) as file:
            if not compressed:
                file.seek(byte)
            lines = (line for chunk in file for line in chunk.splitlines(keepends=True))  # a lone CR ends one too
            for line in islice(lines, row if compressed else 0, None):
                row, byte = row + 1, byte + len(line)
                try:
                    yield line.decode("utf-8-sig").rstrip("\r\n"), ReadPosition(row, byte)
                except UnicodeDecodeError as error:
                    remedy = f"save it as UTF-8 or, if it is compressed, end its name in one of {' '.join(CODECS)}"
                    raise self._error(ReadPosition(row), f"the text is not UTF-8 ({error.reason}): {remedy}") from None


@dataclass
class JsonLinesFile(FileOfLines):
    column: str

    def _rows(self, start: ReadPosition) -> Rows:
        for line, place in self._lines(start):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                cause = f"expected one JSON object a line ({error.msg}: character {error.pos + 1})"
                raise self._error(place, cause) from None
            except RecursionError:
                raise self._error(place, "the JSON is nested deeper than Python reads, about 1,000 levels") from None
            if not isinstance(row, dict):
                raise self._error(place, f"expected one JSON object a line, but found {type(row).__name__}")
            text = self._cell(row, self.column, place)
            try:
                str(text).encode()
            except UnicodeEncodeError:
                raise self._error(place, "the text holds half of a surrogate pair") from None
            yield text, place


@dataclass
class CsvFile(FileOfLines):
    column: str

    def _rows(self, start: ReadPosition) -> Rows:
        csv.field_size_limit(2**31 - 1)  # the default is less than a long document
        for header, _, after_header in islice(self._records(ReadPosition()), 1):
            if self.column not in header:
                remedy = "or, if those are not the columns, save it with commas and with the header first"
                raise self._error(after_header, f"{_no_column(self.column, header)} {remedy}")
            if header.count(self.column) > 1:
                raise self._error(after_header, f"several columns are called {self.column!r}")
            for cells, first, place in self._records(max(start, after_header)):
                if len(cells) != len(header):
                    cause = f"the row has {len(cells)} fields, and the header {len(header)}"
                    raise self._error(first, f"{cause}; a text with a comma or a line break needs quotes")
                yield cells[header.index(self.column)], place

    def _records(self, start: ReadPosition) -> Iterator[tuple[list[str], ReadPosition, ReadPosition]]:
        """Yield each row that is not blank, with the places after its first line and its last."""
        places: list[ReadPosition] = []

        def lines() -> Iterator[str]:
            for line, place in self._lines(start):
                places.append(place)
                yield line + "\n"

        try:
            for cells in csv.reader(lines(), strict=True):
                if any(cell.strip() for cell in cells):
                    yield cells, places[0], places[-1]
                places.clear()
        except csv.Error as error:
            raise self._error(places[0], f"the row's quotes are not valid CSV ({error})") from None


@dataclass
class TextFile(FileOfLines):
    sample_by: str

    def _rows(self, start: ReadPosition) -> Rows:
        lines = self._lines(start)
        if self.sample_by == "line":
            yield from lines
            return
        for _, group in groupby(lines, lambda line: bool(line[0].strip())):
            texts, places = zip(*group, strict=True)
            yield "\n".join(texts), places[-1]


class WholeTextFile(FileOfLines):
    """A file that is one document, read in passages so that its size does not matter."""

    is_running_text = True

    def _rows(self, start: ReadPosition) -> Rows:
        try:
            with io.TextIOWrapper(open_bytes(self.path), encoding="utf-8-sig") as file:
                for skipped in range(0, start.row, PASSAGE_CHARACTERS):
                    file.read(min(PASSAGE_CHARACTERS, start.row - skipped))
                done, text = start.row, ""
                while text := text + file.read(PASSAGE_CHARACTERS + 1 - len(text)):
                    ends = len(text) <= PASSAGE_CHARACTERS
                    words = None if ends else _UP_TO_LAST_WORD.match(text)
                    cut = words.end() if words else PASSAGE_CHARACTERS
                    passage = Passage(text[:cut], starts=not done, ends=ends)
                    done, text = done + len(passage.text), text[cut:]
                    yield (passage.text if passage.starts and ends else passage), ReadPosition(done)
        except UnicodeDecodeError:
            deque(self._lines(ReadPosition()), maxlen=0)  # raises an error that names the line
            raise


@dataclass
class DatasetShard(SourcePart):
    name: str
    dataset: Any  # a datasets.IterableDataset
    index: int
    column: str

    def __str__(self) -> str:
        return f"{self.name} (shard {self.index})"

    def _rows(self, start: ReadPosition) -> Rows:
        shard = self.dataset.shard(self.dataset.num_shards, self.index)
        for number, row in enumerate(islice(shard, start.row, None), start.row + 1):
            yield self._cell(row, self.column, ReadPosition(number)), ReadPosition(number)


class Bookmark(NamedTuple):
    """A place in one of a source's parts."""

    part: int = 0
    row: int = 0
    byte: int = 0


BEGINNING = Bookmark()


def read_documents(
    parts: Sequence[SourcePart], start: Bookmark = BEGINNING, counts: Counter[str] | None = None
) -> Iterator[tuple[Passage, Bookmark]]:
    """Yield the parts' text from `start` on. `counts["blank"]` grows with each blank document that is left out."""
    place = ReadPosition(start.row, start.byte)
    for index in range(start.part, len(parts)):
        for passage, after in parts[index].documents(place, Counter() if counts is None else counts):
            yield passage, Bookmark(index, *after)
        place = ReadPosition()
