"""The header of a data file: a safetensors header whose metadata says which pieces the file holds."""

import json
import os
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError, Count, Shape, expect, expect_count, expect_shape, naming_errors
from sharded_sf.format.manifest import Manifest, checksum, open_regular, parse_json
from sharded_sf.pieces import Piece

MAX_HEADER_BYTES = 100_000_000  # what the safetensors package reads
CHECKSUM_BYTES = 8


class FileEntry(NamedTuple):
    """One tensor of a safetensors file: a piece of a slot."""

    key: str
    slot: str
    piece: Piece
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.piece.numel * DTYPES[self.dtype].size


class StoredPiece(NamedTuple):
    slot: str
    piece: Piece
    at: int  # in the file
    checksums: bytes


class _PieceRecord(msgspec.Struct):
    """A piece as the header's metadata has it. A flat one has no `offset` and `size`."""

    name: str
    slot: str
    start: Count
    stop: Count
    checksums: str
    offset: Shape | msgspec.UnsetType = msgspec.UNSET
    size: Shape | msgspec.UnsetType = msgspec.UNSET


def checksum_bytes(nbytes: int, chunk_bytes: int) -> int:
    return -(-nbytes // chunk_bytes) * CHECKSUM_BYTES


def chunk_checksums(data: memoryview, chunk_bytes: int) -> bytes:
    return b"".join([xxhash.xxh3_64_digest(data[at : at + chunk_bytes]) for at in range(0, len(data), chunk_bytes)])


def encode_header(entries: list[FileEntry], checksums: list[bytearray], save_id: str) -> bytes:
    """Return the bytes of a data file's header.

    Its length does not depend on the checksums' values, so the data can be written first.
    """
    tensors, pieces, at = {}, {}, 0
    for entry, sums in zip(entries, checksums, strict=True):
        piece = entry.piece
        tensors[entry.key] = {
            "dtype": DTYPES[entry.dtype].code,
            "shape": piece.size if piece.numel == prod(piece.size) else [piece.numel],
            "data_offsets": [at, at + entry.nbytes],
        }
        box = {} if piece.is_flat else {"offset": piece.offset, "size": piece.size}
        place = {**box, "start": piece.start, "stop": piece.stop}
        pieces[entry.key] = {"name": piece.name, "slot": entry.slot, **place, "checksums": sums.hex()}
        at += entry.nbytes
    if len(tensors) != len(entries):
        raise CheckpointError("two tensors would be stored under one name")
    metadata = {"format": "pt", "save_id": save_id, "pieces": json.dumps(pieces, separators=(",", ":"))}
    text = json.dumps({"__metadata__": metadata, **tensors}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    expect_count(len(text), "the size of the header", MAX_HEADER_BYTES)
    return len(text).to_bytes(8, "little") + text


def read_header_bytes(folder: Path, name: str, manifest: Manifest) -> bytes:
    """Return the header of a file that is shown, by its size and that header's hash, to be the manifest's own."""
    expected = manifest.files[name]
    with naming_errors(folder / name), open_regular(folder / name) as file:
        if (size := os.fstat(file.fileno()).st_size) != expected.size:
            raise CheckpointError(f"has {size} bytes instead of {expected.size}: it is cut short, or from another save")
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        header = prefix + file.read(length) if length <= min(size, MAX_HEADER_BYTES) else b""
        if checksum(header) != expected.header_hash:
            raise CheckpointError("the header is damaged, or the file is from another save")
    return header


def read_header(folder: Path, name: str, manifest: Manifest) -> list[StoredPiece]:
    header = read_header_bytes(folder, name, manifest)
    with naming_errors(folder / name):
        return list(_decode(header, manifest.files[name].size, manifest))


def _decode(header: bytes, file_size: int, manifest: Manifest) -> Iterator[StoredPiece]:
    tensors = parse_json(header[8:], "the header")
    metadata = expect(tensors.pop("__metadata__", None), dict, "__metadata__")
    listed = parse_json(expect(metadata.get("pieces"), str, "pieces"), "the list of pieces")
    pieces = expect(listed, dict[str, _PieceRecord], "the list of pieces")
    if pieces.keys() != tensors.keys():
        raise CheckpointError("its pieces are not its tensors")
    at = 0
    for key, record in pieces.items():
        slot, piece = _decode_piece(record, manifest)
        dtype, stored = DTYPES[manifest.tensors[piece.name].slots[slot]], expect(tensors[key], dict, key)
        nbytes = piece.numel * dtype.size
        if stored.get("dtype") != dtype.code or stored.get("data_offsets") != [at, at + nbytes]:
            raise CheckpointError(f"{key} is not stored as its piece says")
        try:
            checksums = bytes.fromhex(record.checksums)
        except ValueError:
            raise CheckpointError(f"the checksums of {key} are not hexadecimal") from None
        if len(checksums) != checksum_bytes(nbytes, manifest.chunk_bytes):
            raise CheckpointError(f"{key} does not have one checksum a chunk")
        yield StoredPiece(slot, piece, len(header) + at, checksums)
        at += nbytes
    if len(header) + at != file_size:
        raise CheckpointError("its pieces do not fill it")


def _decode_piece(record: _PieceRecord, manifest: Manifest) -> tuple[str, Piece]:
    name, slot = record.name, record.slot
    tensor = manifest.tensors.get(name)
    if tensor is None or slot not in tensor.slots:
        raise CheckpointError(f"holds slot {slot} of {name}, which the manifest does not list")
    shape = size = tensor.shape
    offset = (0,) * len(shape)
    if record.size is not msgspec.UNSET:
        offset, size = expect_shape(record.offset, "offset"), record.size
        sides = zip(offset, size, shape, strict=False)
        if not len(offset) == len(size) == len(shape) or any(at + n > extent for at, n, extent in sides):
            raise CheckpointError(f"a piece of {name} lies outside it")
    stop = expect_count(record.stop, "stop", prod(size))
    start = expect_count(record.start, "start", stop)
    return slot, Piece(name, shape, offset, size, start, stop).simplified()
