"""Plain text files and other long documents: nothing is lost but what validation reads."""

import gzip
import json
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from sharded_sf.pretrain.data import corpus
from sharded_sf.pretrain.data import documents as readers
from sharded_sf.pretrain.tokenize import main as tokenize
from tests.pretrain.support import GPT2, documents, mixture, take, texts_of, tokens_of, write_jsonl


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr(readers, "PASSAGE_CHARACTERS", 100)
    monkeypatch.setattr(corpus, "BLOCK_CHARACTERS", 700)


def play(speeches, seed=0):
    return "\n" + "".join(f"ROMEO:\n{speech}.\n\n" for speech in documents(speeches, seed))


def tokenized(source, folder, *options):
    assert tokenize([str(source), str(folder), *options]) == 0
    return [np.fromfile(folder / name, np.uint16).tolist() for name in ("validation.bin", "train-00000.bin")]


def packed(texts):
    return [token for text in texts for token in (*text.encode(), 256)]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.txt", str.encode),
        ("a.txt", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_a_text_file_is_kept_whole_and_a_tenth_is_held_out(tmp_path, capsys, name, encode):
    text = play(200) + "水" * 250 + " " * 250 + "\n"
    (tmp_path / name).write_bytes(encode(text))
    validation, training = tokenized(tmp_path / name, tmp_path / "shards")
    assert validation == list(text[: len(text) // 10].encode())
    assert validation + training == packed([text])
    printed = capsys.readouterr().out
    assert f"{len(validation)} tokens are held out for validation, and 0 " in printed
    assert f"of {len(text)} characters read in all, training left out {len(text) // 10} " in printed


def test_reading_in_passages_changes_no_token(tmp_path):
    (tmp_path / "train.txt").write_text(play(200), encoding="utf-8")
    (tmp_path / "val.txt").write_text(play(9, seed=1), encoding="utf-8")
    expected = [[*AutoTokenizer.from_pretrained(GPT2).encode(text), 50256] for text in (play(9, seed=1), play(200))]
    assert tokenized(tmp_path, tmp_path / "shards", "--tokenizer", GPT2) == expected


@pytest.mark.parametrize("form", ["txt", "jsonl"])
@pytest.mark.parametrize("count", [1, 3])
def test_of_a_few_books_only_what_validation_reads_is_held_out(tmp_path, form, count):
    books = [play(100, seed) for seed in range(count)]
    (tmp_path / "books").mkdir()
    for number, book in enumerate(books):
        file = tmp_path / f"books/{number}.{form}"
        file.write_text(book, encoding="utf-8") if form == "txt" else write_jsonl(file, [book])
    validation, training = tokenized(tmp_path / "books", tmp_path / "shards", "--validation_tokens", "300")
    assert 270 < len(validation) <= 300
    assert validation + training == packed(books)


@pytest.mark.parametrize("seed", range(8))
def test_a_stream_gives_each_file_in_one_piece_and_resumes_anywhere(tmp_path, seed):
    generator = random.Random(seed)
    books = [play(60, seed=99), *(play(generator.choice([1, 2, 5, 30]), number) for number in range(8))]
    for number, book in enumerate(books):
        (tmp_path / f"{number}.txt").write_text(book, encoding="utf-8")
    data = mixture(tmp_path, seed=seed, data__validation_tokens=generator.randint(2, 300))
    held_out = bytes(data.sources[0].validation.tolist()).decode()
    batches = take(data, 140)
    assert sorted(texts_of(tokens_of(batches))[:9]) == sorted([books[0].removeprefix(held_out), *books[1:]])
    for done in generator.sample(range(1, 130), 10):
        position = json.loads(json.dumps(batches[done - 1].position))
        assert tokens_of(take(data, 5, done, position)) == tokens_of(batches[done : done + 5])


def test_what_is_left_out_of_records_is_counted(tmp_path, capsys):
    texts = documents(100)
    file = write_jsonl(tmp_path / "a.jsonl", [*texts, "", None, texts[0]])
    validation, training = tokenized(file, tmp_path / "shards", "--validation_tokens", "5")
    assert (validation, training) == (packed(texts)[:5], packed(texts[1:]))
    printed = capsys.readouterr().out
    assert f"5 tokens are held out for validation, and {len(packed(texts[:1])) - 5} at the end" in printed
    assert f"left out {2 * len(texts[0])} that validation has; blank documents: 2" in printed
