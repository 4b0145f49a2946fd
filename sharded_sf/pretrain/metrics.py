"""Reading metrics.jsonl in flat memory, and taking it back to an earlier step."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sharded_sf.pretrain.errors import writing_to
from sharded_sf.pretrain.output import ABANDONED, OutputFolder

MAX_LINE_BYTES = 16 << 20  # a longer line is no record, and is passed on in parts


def _lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Yield the file's bytes line by line, each with its record, or with None if it cannot be read as one."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        begins_a_line = True
        while line := file.readline(MAX_LINE_BYTES):
            yield line, _parse(line) if begins_a_line else None
            begins_a_line = line.endswith(b"\n")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def records_in(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of steps, and pass over any other line."""
    return (record for _, record in _lines(path) if record is not None)


def rewind_metrics(folder: OutputFolder, step: int) -> None:
    """Move the records after `step`, and a last line that a kill cut short, to abandoned/metrics.jsonl.

    Every other line stays. A file that is linked from another run is replaced with a copy, and not written to.
    """
    path, draft = folder.metrics, folder.metrics.with_name(f".{folder.metrics.name}.partial")
    with writing_to(path):
        only_the_end_went = _sort_lines(path, step, draft, folder.path / ABANDONED / path.name)
        is_plain_file = path.is_file() and not path.is_symlink()
        if only_the_end_went and is_plain_file and path.stat().st_nlink == 1:
            os.truncate(path, draft.stat().st_size)  # it stays the file that `tail -f` follows
            draft.unlink()
            return
        if not is_plain_file:
            folder.make_way(path)
        draft.replace(path)


def _sort_lines(path: Path, step: int, to_keep: Path, to_move: Path) -> bool:
    """Copy each line to one of two files. Returns whether the lines to keep are, as they stand, the file's start."""
    with ExitStack() as files:
        kept, moved = files.enter_context(to_keep.open("wb")), None
        last, is_the_start = b"\n", True
        for line, record in _lines(path):
            is_cut_short = not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES and last.endswith(b"\n")
            if record["step"] > step if record else is_cut_short:
                to_move.parent.mkdir(exist_ok=True)
                moved = moved or files.enter_context(to_move.open("ab"))
                moved.write(line.removesuffix(b"\n") + b"\n")
            else:
                kept.write(line)
                last, is_the_start = line, moved is None
        if not last.endswith(b"\n"):
            kept.write(b"\n")
            is_the_start = False
        for file in filter(None, (moved, kept)):
            file.flush()
            os.fsync(file.fileno())
    return is_the_start
