"""Finding where the tokens lie in a file, and their type: numpy, llm.c, Megatron, or a flat file with no header."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sharded_sf.pretrain.errors import DataError

# llm.c starts a file with 256 int32: a magic number that tells the tokens' type, a version, and their count.
_LLM_C_HEADER_BYTES = 1024
_LLM_C_TYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}

# Megatron's index has a magic string, a version, a code for the type, and the counts of sequences and documents.
# Each sequence's length, each sequence's offset in bytes, and each document's first sequence follow.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"LITPKDS": "a packed dataset of LitGPT",
    struct.pack("<i", 20240522): "an evaluation file of llm.c",
}
_SAMPLE_BYTES = 1 << 14
_FEWEST_BYTES_TO_TELL = 128
_UNWRITTEN_BYTES = 1 << 18


class TokenFileLayout(NamedTuple):
    """A file holds `tokens` integers of type `dtype`, from byte `offset` to its end."""

    path: Path
    dtype: np.dtype
    tokens: int
    offset: int = 0

    def map(self) -> np.ndarray:
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.tokens,)))
        except (OSError, ValueError) as error:
            raise DataError(f"cannot read {self.path}: {error}") from None


def layouts_of(paths: Sequence[Path], usual: np.dtype, given: str | None = None) -> list[TokenFileLayout]:
    """Describe each file. One with no header has the `given` type, or else the `usual` one or a wider one."""
    layouts: dict[Path, TokenFileLayout] = {}
    flat_type = np.dtype(given or usual)
    # The largest come first, so that a file too short to show its width can follow the others.
    for path in sorted(paths, key=lambda path: -path.stat().st_size):
        size = path.stat().st_size
        try:
            layout = _declared_layout(path, size, given)
            if layout is None:
                if size >= _FEWEST_BYTES_TO_TELL:
                    flat_type = _flat_type(path, np.dtype(given or usual), may_widen=not given)
                layout = _flat_layout(path, flat_type, size)
        except (OSError, ValueError, struct.error) as error:
            raise DataError(f"cannot read {path} as tokens: {error}") from None
        layouts[path] = layout
    return [layouts[path] for path in paths]


def _declared_layout(path: Path, size: int, given: str | None) -> TokenFileLayout | None:
    with path.open("rb") as file:
        start = file.read(12)
    if (index := path.with_suffix(".idx")).exists():
        return _megatron_layout(path, index, size, given)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        array = np.load(path, "r")
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise DataError(f"{path} must hold integers in row-major order, but has {array.dtype}")
        return _filling(TokenFileLayout(path, array.dtype, array.size, array.offset), size, "its header")
    if dtype := _LLM_C_TYPES.get(start[:4]):
        (count,) = struct.unpack("<8xi", start)
        return _filling(TokenFileLayout(path, np.dtype(dtype), count, _LLM_C_HEADER_BYTES), size, "its header")
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise DataError(f"{path} is {name}: write its tokens with numpy.save")
    return None


def _filling(layout: TokenFileLayout, size: int, authority: str) -> TokenFileLayout:
    if size != layout.offset + layout.tokens * layout.dtype.itemsize:
        found = max(0, size - layout.offset) // layout.dtype.itemsize
        raise DataError(f"{layout.path} holds {found} tokens, but {authority} says {layout.tokens}")
    return layout


def _megatron_layout(path: Path, index: Path, size: int, given: str | None) -> TokenFileLayout:
    content = np.memmap(index, np.uint8, "r")
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack_from(content.data)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise DataError(f"{index} is no memory-mapped index of integer tokens, as Megatron's preprocess_data.py writes")
    if len(content) < _MEGATRON_HEADER.size + 12 * sequences + 8 * bounds:
        raise DataError(f"{index} is cut short")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = np.frombuffer(content, "<i4", sequences, _MEGATRON_HEADER.size)
    offsets = np.frombuffer(content, "<i8", sequences, _MEGATRON_HEADER.size + lengths.nbytes)
    firsts = np.frombuffer(content, "<i8", bounds, _MEGATRON_HEADER.size + lengths.nbytes + offsets.nbytes)
    count = int(offsets[-1]) // dtype.itemsize + int(lengths[-1]) if sequences else 0
    layout = _filling(TokenFileLayout(path, dtype, count), size, str(index))
    if count and not given:
        sampled = firsts[:: bounds // 100 + 1]
        starts = offsets[sampled[(sampled > 0) & (sampled < sequences)]] // dtype.itemsize
        ends = layout.map()[np.append(starts[starts > 0], count) - 1]
        if len(set(ends.tolist())) > 1:
            raise DataError(
                f"the documents in {path} do not end in an end-of-text token, so they would run into each other: "
                f"write it again with --append-eod, or set token_dtype to {dtype.name} to take it as it is"
            )
    return layout


def _flat_type(path: Path, dtype: np.dtype, *, may_widen: bool) -> np.dtype:
    """Return the type of a file with no header, starting from the type that is expected."""
    content = np.memmap(path, np.uint8, "r")
    if len(content) >= _UNWRITTEN_BYTES and not content[-_UNWRITTEN_BYTES:].any():
        raise DataError(f"{path} ends in a long run of zeros, as if its writer had not finished it")
    words = content[: len(content) // 8 * 8].reshape(-1, 8)
    starts = np.linspace(0, max(0, len(words) - _SAMPLE_BYTES // 8), 4, dtype=np.int64)
    sample = np.concatenate([words[start : start + _SAMPLE_BYTES // 8] for start in starts]).ravel()
    width = dtype.itemsize
    while width < 8:
        # Real tokens look alike in even and odd places. The halves of wider integers do not.
        low, high = sample.view(f"<u{width}").reshape(-1, 2).max(axis=0).tolist()
        if high and not low:
            raise DataError(f"every other token in {path} is 0, as in big-endian integers or floats: use numpy.save")
        if high >= 16 or low <= 16 * high:
            break
        width *= 2
    if width == dtype.itemsize:
        return dtype
    if not may_widen:
        raise DataError(f"{path} seems to hold {8 * width}-bit tokens, not {dtype}: leave out token_dtype")
    return np.dtype(f"<u{width}")


def _flat_layout(path: Path, dtype: np.dtype, size: int) -> TokenFileLayout:
    if size % dtype.itemsize:
        raise DataError(f"cannot read {path} as {dtype} tokens: it has {size} bytes. Check token_dtype")
    return TokenFileLayout(path, dtype, size // dtype.itemsize)
