"""Which piece goes into which file, in the sharded and the consolidated layout."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal

from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError
from sharded_sf.format.header import FileEntry
from sharded_sf.format.manifest import TensorInfo
from sharded_sf.pieces import Piece

Plan = dict[str, list[FileEntry]]

INDEX_SUFFIX = ".safetensors.index.json"
MODEL_FILE, MODEL_INDEX = "model.safetensors", f"model{INDEX_SUFFIX}"
MAX_ENTRIES = 50_000  # keeps a header well under the limit of the safetensors package


def save_prefix(save_id: str) -> str:
    """Return the start of every file name of a sharded save. It lets two saves share a folder."""
    return f"save-{save_id}-"


def is_file_of_a_save(name: str) -> bool:
    return re.match(save_prefix("[0-9a-f]{16}"), name) is not None


def rank_file_name(save_id: str, rank: int) -> str:
    return f"{save_prefix(save_id)}rank-{rank:05}.safetensors"


def rank_entries(pieces: Iterable[tuple[Piece, Mapping[str, str]]]) -> list[FileEntry]:
    """Return the entries of a rank's file, from its pieces and the dtypes of their slots."""
    entries, seen = [], Counter[str]()
    for piece, slots in pieces:
        for slot, dtype in slots.items() if piece.numel else ():
            key = f"{piece.name}.{slot}"
            entries.append(FileEntry(f"{key}#{seen[key]}" if seen[key] else key, slot, piece.simplified(), dtype))
            seen[key] += 1
    return entries


def plan_ranks(tensors: Mapping[str, TensorInfo], ranks: int, save_id: str) -> Plan:
    """Lay the tensors end to end, each with all its slots, and cut the row into equal lengths."""
    widths = {name: sum(DTYPES[dtype].size for dtype in info.slots.values()) for name, info in tensors.items()}
    total = sum(info.numel * widths[name] for name, info in tensors.items())
    held: list[list[tuple[Piece, Mapping[str, str]]]] = [[] for _ in range(ranks)]
    at = 0
    for name, info in tensors.items():
        start = 0
        while start < info.numel:
            rank = at * ranks // total
            room = -(-(rank + 1) * total // ranks) - at
            count = min(info.numel - start, -(-room // widths[name]))
            held[rank].append((Piece.flat(name, info.shape, start, start + count), info.slots))
            start, at = start + count, at + count * widths[name]
    return {rank_file_name(save_id, rank): rank_entries(pieces) for rank, pieces in enumerate(held)}


def plan_whole(stem: str, entries: Iterable[FileEntry], max_bytes: int) -> tuple[Plan, dict[str, bytes]]:
    """Plan files of whole tensors, named as Hugging Face names them, and their index if there are several."""
    groups: list[list[FileEntry]] = [[]]
    held = total = 0
    for entry in entries:
        if groups[-1] and (held + entry.nbytes > max_bytes or len(groups[-1]) == MAX_ENTRIES):
            groups.append([])
            held = 0
        groups[-1].append(entry)
        held, total = held + entry.nbytes, total + entry.nbytes
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}, {}
    plan = {f"{stem}-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}
    weight_map = {entry.key: name for name, group in plan.items() for entry in group}
    index = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    return plan, {stem + INDEX_SUFFIX: index.encode()}


def parse_size(size: int | str) -> int:
    """Read a number of bytes from a number, or from text such as 5GB (powers of 1000) or 512MiB (of 1024)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match:
        number, unit, binary = match.groups()
        if nbytes := int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " ")):
            return nbytes
    raise CheckpointError(f"{size!r} is not a size such as 5GB or 512MiB")
