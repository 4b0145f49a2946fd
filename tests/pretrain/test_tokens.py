"""Token shards, flat token files and the default text."""

import pickle
import random
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from sharded_sf.pretrain.data import fingerprint
from sharded_sf.pretrain.data.shuffle import shuffled
from sharded_sf.pretrain.data.token_formats import layouts_of
from sharded_sf.pretrain.data.tokens import TokenFiles
from sharded_sf.pretrain.errors import DataError
from sharded_sf.pretrain.tokenize import main as tokenize
from tests.pretrain.support import GPT2, documents, mixture, take, texts_of, tokens_of, write_jsonl


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 1000, 4097])
def test_the_shuffle_is_a_permutation(length):
    indices = np.arange(length)
    assert sorted(shuffled(indices, length, 3, np.zeros(length))) == indices.tolist()


def test_each_seed_and_epoch_has_an_unrelated_order():
    indices = np.arange(10_000)
    orders = [shuffled(indices, 10_000, seed, np.full(10_000, epoch)) for seed in (0, 1) for epoch in (0, 1)]
    correlations = np.corrcoef([indices, np.roll(orders[0], 1), *orders]) - np.eye(6)
    assert np.abs(correlations).max() < 0.05  # five standard deviations


def test_files_are_read_as_one(tmp_path):
    generator = random.Random(0)
    tokens = np.arange(1, 3000, dtype=np.uint16)
    pieces = np.split(tokens, sorted(generator.choices(range(3000), k=700)))  # more than stay open, some empty
    for number, piece in enumerate(pieces):
        piece.tofile(tmp_path / f"{number:03}.bin")
    files = TokenFiles(layouts_of(sorted(tmp_path.iterdir()), tokens.dtype), 3000)
    starts = generator.choices(range(2950), k=200)
    assert files.rows(starts, 50).tolist() == [tokens[start : start + 50].tolist() for start in starts]
    assert pickle.loads(pickle.dumps(files)).rows([0], len(files))[0].tolist() == tokens.tolist()


def test_tokenize_writes_every_document_with_the_gpt2_tokenizer(tmp_path, text):
    folder = tmp_path / "shards"
    assert tokenize([str(text), str(folder), "--tokenizer", GPT2, "--shard-tokens", "1000"]) == 0
    tokenizer, texts = AutoTokenizer.from_pretrained(GPT2), documents(300)

    def packed(texts):
        return [token for text in texts for token in (*tokenizer.encode(text), 50256)]

    files = [np.fromfile(path, np.uint16).tolist() for path in sorted(folder.glob("train-*.bin"))]
    assert {len(file) for file in files[:-1]} == {1000}
    assert [token for file in files for token in file] == packed(t for n, t in enumerate(texts) if n % 10)
    assert np.fromfile(folder / "validation.bin", np.uint16).tolist() == packed(texts[::10])
    assert max(tokens_of(take(mixture(folder), 1))) > 256  # the shards bring their tokenizer
    with pytest.raises(DataError, match="another tokenizer than bytes"):
        mixture(folder, data__tokenizer="bytes")


def test_tokenize_leaves_nothing_when_it_fails(tmp_path, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", [*documents(100), 7])
    assert tokenize([str(file), str(tmp_path / "shards"), "--validation_tokens", "10"]) == 1
    assert capsys.readouterr().err == f"error: {file}, line 101: expected text, but found int\n"
    assert list(tmp_path.iterdir()) == [file]


def test_tokenize_refuses_a_folder_that_holds_anything(text, shards, capsys):
    assert tokenize([str(text), str(shards)]) == 1
    assert "is not empty" in capsys.readouterr().err


def test_a_shard_that_is_cut_short_is_named(tmp_path, shards):
    folder = shutil.copytree(shards, tmp_path / "copy")
    (folder / "train-00001.bin").write_bytes(bytes(10))
    with pytest.raises(DataError, match=r"train-00001\.bin is missing or cut short"):
        mixture(folder)


@pytest.mark.parametrize(("name", "dtype"), [("a.bin", "uint16"), ("a.bin", "uint32"), ("a.npy", "int32")])
def test_a_flat_file_gives_each_sequence_once_an_epoch_and_holds_out_its_end(tmp_path, name, dtype):
    tokens = np.random.default_rng(0).integers(257, size=120 * 17 + 150).astype(dtype)
    file = tmp_path / name
    np.save(file, tokens) if name == "a.npy" else tokens.tofile(file)
    data = mixture(file, data__token_dtype="uint32" if dtype == "uint32" else None)
    rows = np.concatenate([batch.tokens for batch in take(data, 20)]).tolist()
    in_order = tokens[:-150].reshape(120, 17).tolist()
    assert sorted(rows[:120]) == sorted(rows[120:]) == sorted(in_order)
    assert in_order != rows[:120] != rows[120:]
    assert data.sources[0].validation.tolist() == tokens[-150:].tolist()


def test_a_validation_file_is_not_trained_on_when_the_glob_matches_it(tmp_path):
    np.full(24 * 17 + 5, 1, np.uint16).tofile(tmp_path / "train.bin")
    np.full(100, 2, np.uint16).tofile(tmp_path / "val.bin")
    data = mixture(tmp_path / "*.bin", data__validation_path=tmp_path / "val.bin", data__repeat=False)
    assert tokens_of(take(data)) == [1] * 24 * 17
    assert data.sources[0].validation.tolist() == [2] * 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (np.arange(1, 201, dtype=">u4").tobytes(), "big-endian"),
        (np.full(500, 300, np.uint16).tobytes(), "holds the token 300"),
        (bytes(1001), "cannot read"),
        (np.ones(17, np.uint16).tobytes(), "too few tokens"),
        (b"", "too few tokens"),
    ],
    ids=["big-endian", "another vocabulary", "odd size", "short", "empty"],
)
def test_a_bad_token_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(DataError, match=rf"a\.bin.*{cause}|{cause}.*a\.bin"):
        take(mixture(tmp_path / "a.bin"))


def test_skipped_batches_are_left_out_and_the_rest_keep_their_numbers(text, shards):
    for data in (text, shards):
        whole, skipping = take(mixture(data), 8), take(mixture(data, skip_batches=[[2, 4], [7, 7]]), 4)
        assert [batch.number for batch in skipping] == [1, 5, 6, 8]
        assert tokens_of(skipping) == tokens_of(whole[index] for index in (0, 4, 5, 7))


def first_rows(data, micro_batch_size):
    return [batch.tokens for batch in take(mixture(data, micro_batch_size=micro_batch_size), 3)]


@pytest.mark.parametrize("size", [2, 3])
def test_the_global_batch_does_not_depend_on_the_ranks(ranks, size, text, shards):
    for data in (text, shards, None):
        shares = ranks(size).run(first_rows, data, 1)
        assert np.array_equal(np.concatenate(shares, axis=1), first_rows(data, 12))


def test_the_default_text_holds_out_whole_files():
    source = mixture(data__validation_tokens=10**7).sources[0]
    training, validation = set(texts_of(source.tokens.array.tolist())), set(texts_of(source.validation.tolist()))
    assert len(training) > 100 and len(validation) > 10 and not training & validation
    assert Path(sysconfig.get_path("stdlib"), "os.py").read_text(encoding="utf-8") in training | validation


def test_a_fingerprint_follows_the_content_and_not_the_path(tmp_path):
    content = bytearray(random.Random(0).randbytes(1 << 20))

    def of(name, budget):
        (tmp_path / name).write_bytes(content)
        return fingerprint.of_files([tmp_path / name], budget)

    whole, sampled = of("a", 1 << 20), of("a", 1 << 17)
    assert (of("b", 1 << 20), of("b", 1 << 17)) == (whole, sampled)
    content[500_000] ^= 1
    assert of("a", 1 << 20) != whole
    content[-1] ^= 1
    assert of("a", 1 << 17) != sampled
