"""Other tools' token files give the batches of our own shards."""

import gzip
import struct

import numpy as np
import pytest
import torch

from sharded_sf.pretrain.data.token_formats import layouts_of
from sharded_sf.pretrain.data.tokens import TokenFiles
from sharded_sf.pretrain.errors import DataError
from tests.pretrain.support import mixture, take, tokens_of

TOKENS = np.random.default_rng(0).integers(1, 256, 2000)


def flat(prefix, tokens, dtype):
    tokens.astype(dtype).tofile(f"{prefix}.bin")


def numpy(prefix, tokens, dtype):
    np.save(prefix, tokens.astype(dtype))


def dolma(prefix, tokens, dtype):
    tokens.astype(dtype).tofile(f"{prefix}.npy")
    prefix.with_suffix(".csv.gz").write_bytes(gzip.compress(f"0,{len(tokens)},id,source,1\r\n".encode()))


def llm_c(prefix, tokens, dtype):
    magic, version = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype]
    header = np.array([magic, version, len(tokens), *[0] * 253], np.int32)
    prefix.with_suffix(".bin").write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())


def megatron(prefix, tokens, dtype, ends=None):
    flat(prefix, tokens, dtype)
    bounds = np.union1d([0, len(tokens)], np.flatnonzero(tokens == 256) + 1 if ends is None else ends)
    code, count = {"int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}[dtype], len(bounds) - 1
    arrays = np.diff(bounds).astype(np.int32), bounds[:-1] * np.dtype(dtype).itemsize, np.arange(count + 1)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


@pytest.fixture(scope="module")
def own_tokens(shards):
    return np.concatenate([np.fromfile(path, np.uint16) for path in sorted(shards.glob("train-*.bin"))])


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        *((flat, dtype) for dtype in ("uint16", "int16", "uint32", "int32", "uint64", "int64")),
        *((numpy, dtype) for dtype in ("uint16", "int64", ">i4")),
        *((write, dtype) for write in (dolma, llm_c) for dtype in ("uint16", "uint32")),
        *((megatron, dtype) for dtype in ("uint16", "int16", "int32", "int64")),
    ],
)
def test_a_foreign_folder_gives_the_batches_of_our_shards(tmp_path, shards, own_tokens, write, dtype):
    first_end = np.flatnonzero(own_tokens == 256)[0] + 1
    for number, tokens in enumerate(np.split(own_tokens, [first_end])):
        write(tmp_path / f"train_{number}", tokens, dtype)
    write(tmp_path / "val", np.fromfile(shards / "validation.bin", np.uint16)[:9], dtype)  # too short to show a width
    ours, theirs = mixture(shards), mixture(tmp_path)
    assert tokens_of(take(theirs, 120)) == tokens_of(take(ours, 120))
    assert theirs.sources[0].validation.tolist() == ours.sources[0].validation[:9].tolist()


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_megatron_files_are_named_by_their_prefix_or_either_file(tmp_path, own_tokens, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    megatron(tmp_path / "data/web_text_document", own_tokens, "int32")
    flat(tmp_path / "flat", own_tokens, "uint16")
    assert tokens_of(take(mixture(f"data/web_text_document{suffix}"))) == tokens_of(take(mixture("flat.bin")))


@pytest.mark.parametrize("vocabulary", [4, 65, 257, 50_257, 65_536, 128_256, 262_144])
def test_the_width_of_a_flat_file_is_found_for_any_vocabulary(tmp_path, vocabulary):
    generator, usual = np.random.default_rng(vocabulary), np.dtype("u2" if vocabulary <= 1 << 16 else "u4")
    for dtype in (usual, "i4", "i8"):
        for length in generator.integers(64, 50_000, 5):
            tokens = generator.zipf(1.2, length) % vocabulary
            flat(tmp_path / "a", tokens, dtype)
            files = TokenFiles(layouts_of([tmp_path / "a.bin"], usual), vocabulary)
            assert np.array_equal(files.rows([0], len(files))[0], tokens)


def test_token_dtype_reads_bytes_and_is_refused_if_too_narrow(tmp_path):
    for dtype in ("uint8", "int64"):
        flat(tmp_path / dtype, TOKENS, dtype)
    narrow, wide = (mixture(tmp_path / f"{dtype}.bin", data__token_dtype=dtype) for dtype in ("uint8", "int64"))
    assert tokens_of(take(narrow)) == tokens_of(take(wide))
    with pytest.raises(DataError, match="seems to hold 64-bit tokens, not uint32"):
        mixture(tmp_path / "int64.bin", data__token_dtype="uint32")


def test_megatron_documents_with_no_end_are_taken_only_when_asked(tmp_path):
    megatron(tmp_path / "a", TOKENS, "uint16", ends=[100, 700])
    with pytest.raises(DataError, match="--append-eod, or set token_dtype to uint16"):
        mixture(tmp_path)
    assert mixture(tmp_path, data__token_dtype="uint16").sources[0].validation.tolist() == TOKENS[-150:].tolist()


def cut_short(write, suffix):
    def write_and_cut(prefix):
        write(prefix, TOKENS, "uint16")
        prefix.with_suffix(suffix).write_bytes(prefix.with_suffix(suffix).read_bytes()[:-8])

    return write_and_cut


BAD_FILES = {
    "holds 1996 tokens, but its header says 2000": cut_short(llm_c, ".bin"),
    r"holds 1996 tokens, but .*a\.idx says 2000": cut_short(megatron, ".bin"),
    r"a\.idx is cut short": cut_short(megatron, ".idx"),
    r"cannot read .*a\.npy": cut_short(numpy, ".npy"),
    "no memory-mapped index of integer": lambda prefix: megatron(prefix, TOKENS, "float32"),
    "must hold integers": lambda prefix: numpy(prefix, TOKENS, "float32"),
    "holds the token 4294967": lambda prefix: numpy(prefix, TOKENS + 2**32, "int64"),
    "holds the token -": lambda prefix: numpy(prefix, -TOKENS, "int16"),
    "holds the token 65": lambda prefix: flat(prefix, TOKENS + 2**16, "uint32"),
    "when read as uint16.*token_dtype": lambda prefix: flat(prefix, TOKENS, "uint8"),
    "run of zeros": lambda prefix: dolma(prefix, np.pad(TOKENS, (0, 200_000)), "uint16"),
    "zip archive": lambda prefix: torch.save(torch.from_numpy(TOKENS), prefix.with_suffix(".bin")),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_file_that_cannot_be_read_rightly_is_refused(tmp_path, cause):
    BAD_FILES[cause](tmp_path / "a")
    with pytest.raises(DataError, match=cause):
        take(mixture(tmp_path))
