"""The splits that the names of files and folders declare, with the words that `datasets` knows."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sharded_sf.pretrain.errors import DataError

TRAIN, VALIDATION = "train", "validation"
ALL = "all"  # every file, whatever its name

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")


def split_called(name: str) -> str:
    """Return the usual name of a split, such as validation for val."""
    return _SPLIT_BY_WORD.get(name.lower(), name)


def splits_in_name(name: str) -> set[str]:
    return {_SPLIT_BY_WORD[word] for word in re.split(r"[-._ 0-9]", name.lower()) if word in _SPLIT_BY_WORD}


def declared_splits(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Sort files into splits by their names. The result is empty if the names do not divide the files."""
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    named = {file: _splits_of(file.absolute().relative_to(root)) for file in files}
    if {TRAIN} in named.values():
        # The hub's own layout may call a split anything: data/unsupervised-00000-of-00001.parquet.
        for file, splits in named.items():
            if not splits and file.parent.name == "data" and (shard := _HUB_SHARD.fullmatch(file.name)):
                splits.add(shard[1])
    kinds = {frozenset(splits) for splits in named.values()}
    if len(kinds) == 1 or set().union(*kinds) == {TRAIN}:
        return {}
    declared: dict[str, list[Path]] = {}
    for file, splits in named.items():
        if len(splits) != 1:
            found = ", ".join(sorted(set().union(*kinds)))
            raise DataError(
                f"the names in {root} declare splits ({found}), but that of {file} declares {len(splits) or 'none'}: "
                f"pick the files with a glob and validation_path, or set split to {ALL} to train on every file"
            )
        declared.setdefault(splits.pop(), []).append(file)
    return declared


def _splits_of(relative: Path) -> set[str]:
    """Return the splits that a file's path names. A folder's name counts before the file's own."""
    return set().union(*map(splits_in_name, relative.parts[:-1])) or splits_in_name(relative.name)
