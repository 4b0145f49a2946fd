"""Finding what a source's path names: files of text, files of tokens, or a dataset."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sharded_sf.pretrain.config import DataConfig, SourceConfig
from sharded_sf.pretrain.data.documents import (
    CsvFile,
    DatasetShard,
    JsonLinesFile,
    ParquetFile,
    Part,
    TextFile,
    compression_of,
)
from sharded_sf.pretrain.errors import ConfigError, DataError

log = logging.getLogger(__name__)

TOKEN_FORMATS = (".bin", ".npy")
_JSON_FORMATS = (".jsonl", ".ndjson", ".json")
_FORMATS = (".parquet", ".txt", *_JSON_FORMATS, ".csv", ".arrow", *TOKEN_FORMATS)
_SAVED_DATASET_MARKS = ("dataset_dict.json", "state.json")
_NOTES = re.compile(r"(readme|licen[cs]e)(\.(txt|md|rst))?|_success|_(common_)?metadata", re.IGNORECASE)


def format_of(path: Path) -> str:
    return (path.with_suffix("") if compression_of(path) else path).suffix.lower()


def is_hub_name(path: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and format_of(Path(path)) not in _FORMATS
    return bool(looks_like_one) and not os.path.lexists(path)


def is_dataset(path: str) -> bool:
    """Whether `datasets` should open this: a hub name, a copy of its repository, or a saved dataset."""
    return is_hub_name(path) or _is_saved_dataset(path) or _has_dataset_card(path)


def _is_saved_dataset(path: str) -> bool:
    return any((Path(path).expanduser() / mark).is_file() for mark in _SAVED_DATASET_MARKS)


def _has_dataset_card(path: str) -> bool:
    card = Path(path).expanduser() / "README.md"
    return card.is_file() and card.read_bytes().startswith(b"---")


def find_files(pattern: str) -> list[Path]:
    """The data files that a path, a folder or a glob names, in order of their names."""
    files, left_out = _search(pattern)
    if left_out:
        log.warning("Left out of %s, as hidden, notes or linked twice: %s", pattern, ", ".join(map(str, left_out)))
    return files


def holds_tokens(pattern: str) -> bool:
    files, _ = _search(pattern)
    return format_of(files[0]) in TOKEN_FORMATS


def _search(pattern: str) -> tuple[list[Path], list[Path]]:
    """The data files, and what is left out. Any other file is refused, because it may be data."""
    named = Path(pattern).expanduser()
    # Path.glob takes no absolute pattern.
    matches = [named] if os.path.lexists(named) else map(Path, glob.glob(str(named), recursive=True))  # noqa: PTH207
    try:
        found = sorted({path for match in matches for path in _walk(match)})
    except OSError as error:
        raise DataError(f"cannot read {pattern}: {error}") from None
    files: dict[Path, Path] = {}
    left_out = []
    for path in found:
        is_beside_data = path != named and (path.name.startswith(".") or _NOTES.fullmatch(path.name))
        if is_beside_data or path.is_dir() or path.resolve() in files:
            left_out.append(path)
        else:
            _require_readable(path)
            files[path.resolve()] = path
    if not files:
        raise DataError(f"{pattern}: found no data file (their names end in one of {_FORMATS})")
    if len({format_of(file) in TOKEN_FORMATS for file in files.values()}) > 1:
        raise DataError(f"{pattern} names both text and token files: pick one kind with a glob")
    return list(files.values()), left_out


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at or under a path, through links. A folder that is hidden or leads back up is given whole."""
    is_hidden = above and path.name.startswith(".")
    if not (is_hidden or path.exists()):
        raise DataError(f"{path} is a link to {path.readlink()}, which does not exist")
    if is_hidden or not path.is_dir() or any(folder.is_relative_to(path.resolve()) for folder in above):
        yield path
        return
    for entry in path.iterdir():
        yield from _walk(entry, (*above, path.resolve()))


def _require_readable(file: Path) -> None:
    if format_of(file) not in _FORMATS:
        raise DataError(
            f"{file}: cannot tell the format; the name must end in one of {_FORMATS}. "
            "If it is no data, leave it out with a glob"
        )
    if format_of(file) in TOKEN_FORMATS and compression_of(file):
        raise DataError(f"{file}: token files are read in place, so decompress it first")


def find_split(source: SourceConfig) -> tuple[list[Path], list[Path]]:
    """A local source's training and validation files. A file named as both is for validation."""
    assert source.path is not None
    for name, plain in (("subset", None), ("split", "train"), ("validation_split", None)):
        if getattr(source, name) != plain:
            remedy = f"pass --data.{name} {plain or 'null'}" if isinstance(source, DataConfig) else f"drop {name}"
            raise ConfigError(f"{source.path} names plain files, which have no subset or split: {remedy}")
    validation = find_files(source.validation_path) if source.validation_path else []
    held_out = {path.resolve() for path in validation}
    return [path for path in find_files(source.path) if path.resolve() not in held_out], validation


def file_parts(files: Sequence[Path], source: SourceConfig) -> list[Part]:
    parts: list[Part] = []
    for path in files:
        kind = format_of(path)
        if kind == ".parquet":
            parts.append(ParquetFile(path, source.text_column))
        elif kind in _JSON_FORMATS:
            parts.append(JsonLinesFile(path, source.text_column))
        elif kind == ".txt":
            parts.append(TextFile(path, source.sample_by))
        elif kind == ".csv":
            parts.append(CsvFile(path, source.text_column))
        elif kind == ".arrow":
            dataset = _stream(str(path), "arrow", split="train", data_files=glob.escape(str(path)))
            parts += _shards(str(path), dataset, source)
        else:
            raise DataError(f"{path} holds tokens, where text is needed")
    return parts


def dataset_parts(source: SourceConfig, split: str) -> list[Part]:
    assert source.path is not None
    path = str(Path(source.path).expanduser())
    if not _is_saved_dataset(path):
        return _shards(path, _stream(path, path, name=source.subset, split=split), source)
    import datasets

    saved = datasets.load_from_disk(path)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    if split not in splits:
        raise DataError(f"{path} has no split {split!r}, only {list(splits)}")
    return _shards(path, splits[split].to_iterable_dataset(), source)


def _stream(label: str, path: str, **options: Any) -> Any:
    import datasets  # slow to import, and most local files do without it

    try:
        return datasets.load_dataset(path, streaming=True, **options)
    except (OSError, ValueError, RuntimeError) as error:
        where = "is no local path, and " if is_hub_name(label) else ""
        raise DataError(f"{label} {where}does not load as a dataset: {error}") from None


def _shards(name: str, dataset: Any, source: SourceConfig) -> list[Part]:
    return [DatasetShard(name, dataset, index, source.text_column) for index in range(dataset.num_shards)]
