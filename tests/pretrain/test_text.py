"""Streams of text: formats, untidy files, validation, mixing and resuming."""

import bz2
import gzip
import json
import lzma
import re
from collections import Counter

import datasets
import numpy as np
import pytest
import zstandard
from transformers import AutoTokenizer

from sharded_sf.pretrain.data import corpus
from sharded_sf.pretrain.errors import ConfigError, DataError
from tests.pretrain.support import (
    GPT2,
    documents,
    mixture,
    take,
    texts_of,
    tokens_of,
    whole_documents,
    write_fineweb,
    write_jsonl,
)

TEXTS = documents(120)
LINES = [json.dumps({"text": text}) for text in TEXTS]
JSONL = "\n".join([*LINES, ""]).encode()


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_CHARACTERS", 400)


def written(path, content):
    path.write_bytes(content)
    return path


def several_uneven_files(folder):
    write_fineweb(folder / "a.parquet", TEXTS[:1])
    write_fineweb(folder / "b.parquet", [])
    write_jsonl(folder / "c.jsonl", TEXTS[1:100])
    written(folder / "d.jsonl", b"")
    write_fineweb(folder / "e" / "e.parquet", TEXTS[100:])
    write_jsonl(folder / ".ipynb_checkpoints" / "c.jsonl", ["hidden"])
    written(folder / "_SUCCESS", b"")
    return folder


def a_glob(folder):
    write_fineweb(folder / "0.parquet", TEXTS[:70])
    write_fineweb(folder / "1.parquet", TEXTS[70:])
    write_jsonl(folder / "other.jsonl", ["not matched"])
    return folder / "*.parquet"


def dataset_repository(folder):
    write_fineweb(folder / "data/train-00000-of-00002.parquet", TEXTS[:50])
    write_fineweb(folder / "data/train-00001-of-00002.parquet", TEXTS[50:])
    write_fineweb(folder / "data/validation-00000-of-00001.parquet", ["held out"])
    written(folder / "README.md", b"---\nlicense: mit\n---\n")
    return folder


def saved_dataset(folder):
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS})).save_to_disk(folder)
    return folder


def untidy_json_lines(folder):
    rows = [f'{{"id": {n}, "meta": {{"a": []}}, {line[1:]}' for n, line in enumerate(LINES)]
    noise = ["", "  ", '{"text": null}', '{"text": ""}', '{"text": " \\n"}']
    return written(folder / "a [1].jsonl", "\r\n".join([*noise, *rows[:9], *noise, *rows[9:]]).encode("utf-8-sig"))


def two_zstd_frames(folder):
    return written(folder / "a.jsonl.zst", zstandard.compress(JSONL[:999]) + zstandard.compress(JSONL[999:]))


FORMS = {
    "parquet": lambda folder: write_fineweb(folder / "a.parquet", TEXTS),
    "parquet with nulls": lambda folder: write_fineweb(folder / "a.parquet", [None, "", *TEXTS, None]),
    "gzip": lambda folder: written(folder / "a.json.gz", gzip.compress(JSONL)),
    "bzip2": lambda folder: written(folder / "a.jsonl.bz2", bz2.compress(JSONL)),
    "xz": lambda folder: written(folder / "a.jsonl.xz", lzma.compress(JSONL)),
    "text": lambda folder: written(folder / "a.txt", "\n".join(TEXTS).encode()),
    "windows text": lambda folder: written(folder / "A.TXT", "\r\n\r\n".join(TEXTS).encode("utf-8-sig")),
    "old mac text": lambda folder: written(folder / "a.txt", "\r".join(TEXTS).encode()),
    "csv": lambda folder: written(folder / "a.csv", "\r\n".join(["text", *TEXTS]).encode("utf-8-sig")),
} | {
    form.__name__: form
    for form in (two_zstd_frames, untidy_json_lines, several_uneven_files, a_glob, dataset_repository, saved_dataset)
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_batches_of_a_clean_file_and_resumes_exactly(tmp_path, form):
    clean = mixture(write_jsonl(tmp_path / "clean.jsonl", TEXTS))
    (tmp_path / "form").mkdir()
    data = mixture(FORMS[form](tmp_path / "form"), data__sample_by="line")
    batches = take(data)  # more than one epoch
    assert tokens_of(batches) == tokens_of(take(clean))
    assert data.sources[0].validation.tolist() == clean.sources[0].validation.tolist()
    for done in (1, 7, 20, 31, 36):
        position = json.loads(json.dumps(batches[done - 1].position))
        assert tokens_of(take(data, 4, done, position)) == tokens_of(batches[done : done + 4])


def test_a_resume_does_not_read_from_the_start(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    data = mixture(file)
    batches = take(data, 22)
    file.write_bytes(b"?" * 2000 + JSONL[2000:])
    assert tokens_of(take(data, 2, 20, batches[19].position)) == tokens_of(batches[20:])


def test_an_epoch_holds_each_document_once_in_an_order_that_the_seed_sets(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    data = mixture(file, data__validation_tokens=10_000)
    training = [text for number, text in enumerate(TEXTS) if number % 10]
    seen = texts_of(tokens_of(take(data, 90)))
    first, second = seen[: len(training)], seen[len(training) : 2 * len(training)]
    assert texts_of(data.sources[0].validation) == TEXTS[::10]
    assert sorted(first) == sorted(second) == sorted(training)
    assert training != first != second
    assert texts_of(tokens_of(take(mixture(file, data__validation_tokens=10_000, seed=1))))[:20] != first[:20]


def test_without_repeat_the_batches_end_with_the_last_whole_one(tmp_path):
    data = mixture(write_jsonl(tmp_path / "a.jsonl", TEXTS), data__repeat=False, data__validation_tokens=10_000)
    tokens = sum(len(text.encode()) + 1 for number, text in enumerate(TEXTS) if number % 10)
    assert len(take(data, 1000)) == tokens // (12 * 17)


def test_validation_text_is_kept_out_of_every_source(tmp_path):
    repeated = write_jsonl(tmp_path / "a.jsonl", TEXTS + TEXTS)
    overlapping = write_jsonl(tmp_path / "b.jsonl", TEXTS[::-1])
    given = write_jsonl(tmp_path / "validation.jsonl", TEXTS[3:6])
    sources = [{"path": str(repeated)}, {"path": str(overlapping), "validation_path": str(given)}]
    data = mixture(data__sources=sources, data__validation_tokens=10_000)
    assert texts_of(data.sources[1].validation) == TEXTS[3:6]
    for source in data.sources:
        trained = set(texts_of(source.read(0, 1000, np.arange(1000)).ravel()))
        assert trained == set(TEXTS) - set(TEXTS[::10]) - set(TEXTS[3:6])


def test_a_dataset_validates_on_its_split(tmp_path):
    data = mixture(dataset_repository(tmp_path), data__validation_split="validation")
    assert texts_of(data.sources[0].validation) == ["held out"]


def test_sources_hold_their_shares_at_every_step(tmp_path):
    weights = {"a": 5, "b": 2, "c": 0.1}
    for letter in weights:
        write_jsonl(tmp_path / f"{letter}.jsonl", [letter * length for length in range(20, 60)])
    data = mixture(data__sources=[{"path": str(tmp_path / f"{x}.jsonl"), "weight": w} for x, w in weights.items()])
    drawn = Counter()
    for step, batch in enumerate(take(data), 1):
        drawn.update(chr(row.min()) for row in batch.tokens)
        assert all(abs(drawn[letter] - 12 * step * weight / 7.1) < 1.1 for letter, weight in weights.items())


@pytest.mark.parametrize(
    ("sample_by", "first"), [("line", "one"), ("paragraph", "one\n two"), ("file", "one\n two\n\n3\n")]
)
def test_a_text_file_is_cut_into_documents(tmp_path, sample_by, first):
    written(tmp_path / "a.txt", b"one\r\n two\r\n\r\n3\r\n")
    written(tmp_path / "b.txt", b"four" * 100)
    assert texts_of(mixture(tmp_path, data__sample_by=sample_by).sources[0].validation) == [first]


def test_fineweb_is_packed_with_the_gpt2_tokenizer(tmp_path):
    texts = [*TEXTS, "This one spells out <|endoftext|> and goes on."]
    data = mixture(write_fineweb(tmp_path / "a.parquet", texts), data__tokenizer=GPT2, data__validation_tokens=2)
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    packed = whole_documents(tokens_of(take(data)), end=50256)[:120]
    assert sorted(tokenizer.batch_decode(packed)) == sorted(texts[1:])
    assert tokenizer.encode(TEXTS[5]) in packed


BAD_FILES = [
    ("a.jsonl", b"", "holds no text"),
    ("a.jsonl", b'{"text": null}\n\n{"text": ""}\n', "holds no text"),
    ("a.jsonl", b'{"text": "the same"}\n' * 30, "no text to train on"),
    ("a.jsonl", b'{"body": "a", "id": 1}\n', r"line 1: there is no column 'text', only \['body', 'id'\]"),
    ("a.jsonl", JSONL + b'\n{"text": "cut sh', "line 122: expected one JSON object a line"),
    ("a.json", b'[{"text": "a"}]', "line 1: expected one JSON object a line, but found list"),
    ("a.jsonl", JSONL + b'{"text": 7}\n', "line 121: expected text, but found int"),
    ("a.jsonl", JSONL + b'{"text": "\\ud83d"}\n', "line 121: .* surrogate"),
    ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2: the text is not UTF-8"),
    ("a.txt", "one\n".encode("utf-16"), "line 1: the text is not UTF-8"),
    ("a.jsonl.gz", gzip.compress(JSONL)[:-200], "cannot read"),
    ("a.jsonl.zst", zstandard.compress(JSONL)[:-200], "cannot read"),
    ("a.jsonl", JSONL + b"[" * 100_000 + b"]" * 100_000, "line 121: the JSON is nested deeper"),
    ("a.jsonl", gzip.compress(JSONL), "if it is compressed, end its name in"),
    ("a.parquet", JSONL, "cannot read"),
    ("a.docx", JSONL, "cannot tell the format"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    file = written(tmp_path / name, content)
    with pytest.raises(DataError, match=cause) as caught:
        take(mixture(file))
    assert str(file) in str(caught.value)


def test_a_wrong_column_in_a_later_file_is_found_at_the_start(tmp_path):
    write_fineweb(tmp_path / "a.parquet", TEXTS)
    write_jsonl(tmp_path / "b.jsonl", TEXTS, column="content")
    with pytest.raises(DataError, match=r"b\.jsonl, line 1: there is no column 'text'"):
        mixture(tmp_path)


@pytest.mark.parametrize("name", ["missing.jsonl", "*.parquet", "missing", "."])
def test_a_path_with_no_files_is_named(tmp_path, name):
    with pytest.raises(DataError, match=re.escape(f"{tmp_path / name}: found no data file")):
        mixture(tmp_path / name)


def test_a_split_of_plain_files_is_refused(text):
    with pytest.raises(ConfigError, match="no subset or split"):
        mixture(text, data__split="test")
