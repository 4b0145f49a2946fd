"""The folder that `sharded-sf tokenize` writes: flat token files, their index and their tokenizer."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sharded_sf.pretrain.errors import DataError

INDEX = "tokens.json"
VALIDATION = "validation.bin"
TOKENIZER = "tokenizer"


@dataclass(kw_only=True)
class ShardIndex:
    dtype: str
    tokenizer: str  # its fingerprint
    tokens: dict[str, int]  # in each file

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the index, once every file that it lists is found whole."""
        try:
            index = cls(**json.loads((folder / INDEX).read_bytes()))
            item_size = np.dtype(index.dtype).itemsize
        except (TypeError, ValueError) as error:
            raise DataError(f"{folder / INDEX} is damaged: {error}") from None
        for name, count in index.tokens.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != count * item_size:
                raise DataError(f"{folder / name} is missing or cut short: it should hold {count} tokens")
        return index

    def write(self, folder: Path) -> None:
        (folder / INDEX).write_text(json.dumps(asdict(self), indent=2) + "\n")


def is_shard_folder(path: str | None) -> bool:
    return path is not None and (Path(path).expanduser() / INDEX).is_file()


def write_shards(folder: Path, blocks: Iterable[np.ndarray], shard_tokens: int) -> dict[str, int]:
    """Write the tokens to files of `shard_tokens` each, and return how many each file got."""
    counts: dict[str, int] = {}
    written = 0
    for block in blocks:
        while len(block):
            number, filled = divmod(written, shard_tokens)
            name = f"train-{number:05d}.bin"
            piece, block = np.split(block, [shard_tokens - filled])
            with (folder / name).open("ab") as file:
                file.write(piece.data)
            counts[name] = filled + len(piece)
            written += len(piece)
    return counts
