"""Finding what a source's path names: files of text, files of tokens, or a dataset."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sharded_sf.pretrain.config import SourceConfig
from sharded_sf.pretrain.data.documents import (
    COMPRESSIONS,
    DatasetShard,
    JsonLinesFile,
    ParquetFile,
    Part,
    TextFile,
)
from sharded_sf.pretrain.errors import ConfigError, DataError

TOKEN_FORMATS = (".bin", ".npy")
_JSON_FORMATS = (".jsonl", ".ndjson", ".json")
_DATASETS_FORMATS = (".csv", ".arrow")
_FORMATS = (".parquet", ".txt", *_JSON_FORMATS, *_DATASETS_FORMATS, *TOKEN_FORMATS)
_SAVED_DATASET_MARKS = ("dataset_dict.json", "state.json")


def format_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix.lower()


def is_hub_name(path: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and format_of(Path(path)) not in _FORMATS
    return bool(looks_like_one) and not Path(path).exists()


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
    path = Path(pattern).expanduser()
    # Path.glob takes no absolute pattern.
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = set()
    for match in matches:
        if match.is_dir():
            files.update(_data_files_in(match))
        elif format_of(match) in _FORMATS:
            files.add(match)
        elif match == path:
            raise DataError(f"{match}: cannot tell the format; the name must end in one of {_FORMATS}")
    if not files:
        raise DataError(f"{pattern}: found no data file (their names end in one of {_FORMATS})")
    if len({format_of(file) in TOKEN_FORMATS for file in files}) > 1:
        raise DataError(f"{pattern} names both text and token files: pick one kind with a glob")
    return sorted(files)


def _data_files_in(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.rglob("*")
        if format_of(path) in _FORMATS
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def find_split(source: SourceConfig) -> tuple[list[Path], list[Path]]:
    """A local source's training and validation files. A file named as both is for validation."""
    assert source.path is not None
    if source.subset or source.validation_split or source.split != "train":
        raise ConfigError(f"{source.path} names plain files, which have no subset or split")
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
        elif kind in _DATASETS_FORMATS:
            dataset = _stream(str(path), kind[1:], split="train", data_files=glob.escape(str(path)))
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
