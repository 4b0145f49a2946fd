"""Finding what a source's path names: files of text, files of tokens, or a dataset."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sharded_sf.pretrain.config import DataConfig, SourceConfig
from sharded_sf.pretrain.data import splits
from sharded_sf.pretrain.data.compression import CODECS, compression_of
from sharded_sf.pretrain.data.documents import (
    CsvFile,
    DatasetShard,
    JsonLinesFile,
    ParquetFile,
    SourcePart,
    TextFile,
    WholeTextFile,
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
    return bool(looks_like_one) and not os.path.lexists(_with_megatron_suffix(path))


def _with_megatron_suffix(pattern: str) -> str:
    """Return the path of the tokens, where `pattern` names a Megatron dataset.

    Megatron names a pair of files by their prefix. That, or the index, stands for the tokens.
    """
    prefix = str(Path(pattern).expanduser()).removesuffix(".idx")
    is_pair = not os.path.lexists(prefix) and os.path.lexists(f"{prefix}.idx")
    return f"{prefix}.bin" if is_pair else pattern


def is_dataset(path: str) -> bool:
    """Tell whether `datasets` should open this: a hub name, a copy of its repository, or a saved dataset."""
    return is_hub_name(path) or _is_saved_dataset(path) or _has_dataset_card(path)


def _is_saved_dataset(path: str) -> bool:
    return any((Path(path).expanduser() / mark).is_file() for mark in _SAVED_DATASET_MARKS)


def _has_dataset_card(path: str) -> bool:
    card = Path(path).expanduser() / "README.md"
    return card.is_file() and card.read_bytes().startswith(b"---")


def find_files(pattern: str) -> list[Path]:
    """Return the data files that a path, a folder or a glob names, in order of their names."""
    files, left_out = _search(pattern)
    if left_out := [path for path in left_out if path.suffix != ".idx"]:  # Megatron's index is read with its tokens
        log.warning("Left out of %s, as hidden, no data or linked twice: %s", pattern, _listed(left_out))
    return files


def _listed(paths: Sequence[Path], most: int = 20) -> str:
    return ", ".join(map(str, paths[:most])) + (f" and {len(paths) - most:,} more" if len(paths) > most else "")


def holds_tokens(pattern: str) -> bool:
    files, _ = _search(pattern)
    return format_of(files[0]) in TOKEN_FORMATS


def exists(pattern: str) -> bool:
    return bool(_matches(_expanded(pattern)))


def _expanded(pattern: str) -> Path:
    return Path(_with_megatron_suffix(pattern)).expanduser()


def _matches(named: Path) -> list[Path]:
    if os.path.lexists(named):
        return [named]
    return [Path(match) for match in glob.glob(str(named), recursive=True)]  # noqa: PTH207 - it may be absolute


def _search(pattern: str) -> tuple[list[Path], list[Path]]:
    """Return the data files, and what is left out. Any other file is refused, because it may be data."""
    named = _expanded(pattern)
    if not (matches := _matches(named)):
        raise DataError(
            f"{pattern}: found no data file, because no such path exists. `sharded-sf tokenize` writes token shards"
        )
    try:
        found = sorted({path for match in matches for path in _walk(match)})
    except OSError as error:
        raise DataError(f"cannot read {pattern}: {error}") from None
    companions = _companions_of_tokens(found)
    files: dict[Path, Path] = {}
    left_out = []
    for path in found:
        is_beside_data = path != named and (path.name.startswith(".") or _NOTES.fullmatch(path.name))
        if is_beside_data or path in companions or path.is_dir() or path.resolve() in files:
            left_out.append(path)
        else:
            _require_readable(path)
            files[path.resolve()] = path
    if not files:
        raise DataError(f"{pattern}: found no data file (their names end in one of {_FORMATS})")
    if len({format_of(file) in TOKEN_FORMATS for file in files.values()}) > 1:
        raise DataError(f"{pattern} names both text and token files: pick one kind with a glob")
    return list(files.values()), left_out


def _companions_of_tokens(found: Sequence[Path]) -> set[Path]:
    """Return the files that the usual tools leave beside their token files."""
    tokens = [path for path in found if path.suffix.lower() in TOKEN_FORMATS]
    # Megatron's index, and Dolma's list of documents.
    companions = {path.with_suffix(suffix) for path in tokens for suffix in (".idx", ".csv.gz")}
    # nanoGPT keeps its script, its vocabulary and the text that it tokenized beside train.bin.
    folders = {path.parent for path in tokens if path.name == "train.bin"}
    return companions | {folder / name for folder in folders for name in ("prepare.py", "meta.pkl", "input.txt")}


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at or under a path, through links. A folder that is hidden or leads back up is given whole."""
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
            f"{file}: cannot tell the format; the name must end in one of {_FORMATS}, which for text may be "
            f"followed by one of {tuple(CODECS)}. "
            "If it is no data, leave it out with a glob"
        )
    if format_of(file) in TOKEN_FORMATS and compression_of(file):
        raise DataError(f"{file}: token files are read in place, so decompress it first")


class Split(NamedTuple):
    training: list[Path]
    validation: list[Path]
    remarks: list[str]  # on how the files were chosen, for messages


def find_split(source: SourceConfig) -> Split:
    """Find a local source's training and validation files. A file named as both is for validation."""
    assert source.path is not None
    validation = find_validation_files(source)
    held_out = {path.resolve() for path in validation}
    files = [path for path in find_files(source.path) if path.resolve() not in held_out]
    declared = splits.declared_splits(files) if files and source.split != splits.ALL else {}
    _require_no_split(source, divided=bool(declared))
    if not declared:
        return Split(files, validation, [])

    def files_of(name: str) -> list[Path]:
        if splits.split_called(name) not in declared:
            raise DataError(f"{source.path} has no split {name!r}, only {list(declared)}")
        return declared.pop(splits.split_called(name))

    training = files_of(source.split)
    if source.validation_split:
        validation = files_of(source.validation_split)
    elif not validation:
        validation = declared.pop(splits.VALIDATION, [])
    log.info("%s has splits: training reads %s", source.path, _listed(training))
    for name, unread in declared.items():
        log.info("Left out of %s, as its %s split: %s", source.path, name, _listed(unread))
    return Split(training, validation, [f"only its {source.split} split; set split to {splits.ALL} for every file"])


def find_validation_files(source: SourceConfig) -> list[Path]:
    """Find the files that `validation_path` names. Of a folder that has splits, they are its validation split."""
    if not source.validation_path:
        return []
    files = find_files(source.validation_path)
    try:
        return splits.declared_splits(files).get(splits.VALIDATION, files)
    except DataError:
        return files  # the names are no clear division, and the user has chosen these files


def _require_no_split(source: SourceConfig, *, divided: bool) -> None:
    plain: dict[str, tuple[str | None, ...]] = {"subset": (None,)}
    if not divided:
        plain |= {"split": (splits.TRAIN, splits.ALL), "validation_split": (None,)}
    for name, values in plain.items():
        if getattr(source, name) not in values:
            remedy = f"pass --data.{name} {values[0] or 'null'}" if isinstance(source, DataConfig) else f"drop {name}"
            raise ConfigError(f"{source.path} names plain files, with no subset or split of that name: {remedy}")


def file_parts(files: Sequence[Path], source: SourceConfig) -> list[SourcePart]:
    parts: list[SourcePart] = []
    for path in files:
        kind = format_of(path)
        if kind == ".parquet":
            parts.append(ParquetFile(path, source.text_column))
        elif kind in _JSON_FORMATS:
            parts.append(JsonLinesFile(path, source.text_column))
        elif kind == ".txt":
            parts.append(WholeTextFile(path) if source.sample_by == "file" else TextFile(path, source.sample_by))
        elif kind == ".csv":
            parts.append(CsvFile(path, source.text_column))
        elif kind == ".arrow":
            dataset = _stream(str(path), "arrow", split="train", data_files=glob.escape(str(path)))
            parts += _shards(str(path), dataset, source)
        else:
            raise DataError(f"{path} holds tokens, where text is needed")
    return parts


def dataset_parts(source: SourceConfig, split: str) -> list[SourcePart]:
    assert source.path is not None
    path = str(Path(source.path).expanduser())
    if not _is_saved_dataset(path):
        return _shards(path, _stream(path, path, name=source.subset, split=split), source)
    import datasets

    saved = datasets.load_from_disk(path)
    by_name = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    if split not in by_name:
        raise DataError(f"{path} has no split {split!r}, only {list(by_name)}")
    return _shards(path, by_name[split].to_iterable_dataset(), source)


def _stream(label: str, path: str, **options: Any) -> Any:
    import datasets  # slow to import, and most local files do without it

    try:
        return datasets.load_dataset(path, streaming=True, **options)
    except (OSError, ValueError, RuntimeError) as error:
        where = "is no local path, and " if is_hub_name(label) else ""
        raise DataError(f"{label} {where}does not load as a dataset: {error}") from None


def _shards(name: str, dataset: Any, source: SourceConfig) -> list[SourcePart]:
    return [DatasetShard(name, dataset, index, source.text_column) for index in range(dataset.num_shards)]
