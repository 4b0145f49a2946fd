"""Telling data apart by content, wherever it lies."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

READ_BUDGET = 256 << 20
_BLOCK = 64 << 10


def of_value(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def of_array(array: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(array.tobytes())


def of_files(paths: Sequence[Path], budget: int = READ_BUDGET) -> str:
    """Hash the files' sizes and bytes: all of them up to `budget`, and evenly spaced blocks beyond it."""
    sizes = [path.stat().st_size for path in paths]
    share = min(1.0, budget / max(1, sum(sizes)))
    digest = xxhash.xxh3_64(json.dumps(sizes).encode())
    for path, size in zip(paths, sizes, strict=True):
        blocks = -(-size // _BLOCK)
        chosen = np.linspace(0, blocks - 1, min(blocks, max(2, int(blocks * share)))).round()
        with path.open("rb") as file:
            for block in chosen:
                file.seek(int(block) * _BLOCK)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()
