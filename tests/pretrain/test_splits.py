"""Folders whose names declare splits."""

import logging

import numpy as np
import pytest
from datasets.data_files import DataFilesDict, get_data_patterns

from sharded_sf.pretrain.data.splits import declared_splits
from sharded_sf.pretrain.errors import DataError
from tests.pretrain.support import documents, mixture, take, texts_of, tokens_of, write_jsonl


def fill(folder, names):
    """Write other documents to each file, and return them by the file's name."""
    texts = {name: documents(5, seed) for seed, name in enumerate(names)}
    for name in names:
        write_jsonl(folder / name, texts[name])
    return texts


def trained_and_validated(path, **options):
    data = mixture(path, data__validation_tokens=10_000, **options)
    return set(texts_of(tokens_of(take(data)))), set(texts_of(data.sources[0].validation))


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl validation.jsonl test.jsonl",
        "Stories-train.jsonl Stories-valid.jsonl",
        "my_training_1.jsonl train2.jsonl c4.dev.jsonl eval.jsonl evaluation-0.jsonl testing.jsonl",
        "train/a.jsonl train/test.jsonl val/a.jsonl en/test_1/a.jsonl",
        "data/train-00000-of-00001.jsonl data/test-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl",
    ],
)
def test_names_declare_the_splits_that_datasets_finds(tmp_path, names):
    fill(tmp_path, names.split())
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), base_path=str(tmp_path))
    ours = declared_splits(sorted(tmp_path.rglob("*.jsonl")))
    assert {name: set(map(str, files)) for name, files in ours.items()} == {
        str(name): set(files) for name, files in theirs.items()
    }


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
@pytest.mark.parametrize("train", ["train.jsonl", "Train/00.jsonl"])
def test_a_folder_trains_and_validates_on_its_splits(tmp_path, caplog, pattern, train):
    caplog.set_level(logging.INFO, "sharded_sf.pretrain")
    texts = fill(tmp_path, [train, "val.jsonl", "test.jsonl"])
    assert trained_and_validated(tmp_path / pattern) == (set(texts[train]), set(texts["val.jsonl"]))
    assert f"as its test split: {tmp_path / 'test.jsonl'}" in caplog.text


def test_options_choose_among_the_splits(tmp_path):
    train, validation, test = map(set, fill(tmp_path, ["train.jsonl", "valid.jsonl", "test.jsonl"]).values())
    assert trained_and_validated(tmp_path, data__validation_split="test") == (train, test)
    assert trained_and_validated(tmp_path, data__validation_path=tmp_path / "test.jsonl") == (train, test)
    assert trained_and_validated(tmp_path / "train.jsonl", data__validation_path=tmp_path) == (train, validation)
    assert set.union(*trained_and_validated(tmp_path, data__split="all")) == train | validation | test
    with pytest.raises(DataError, match="no split 'other'"):
        mixture(tmp_path, data__split="other")


@pytest.mark.parametrize("names", ["contest.jsonl interval.jsonl", "a.jsonl train.jsonl", "test/a.jsonl test/b.jsonl"])
def test_names_that_divide_nothing_are_all_read(tmp_path, names):
    texts = {text for texts in fill(tmp_path, names.split()).values() for text in texts}
    assert set.union(*trained_and_validated(tmp_path)) == texts


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("emma.jsonl the test of time.jsonl", "declares none.*set split to all"),
        ("train.jsonl val.jsonl more.jsonl", "more.jsonl declares none"),
        ("train.jsonl train_val.jsonl", "train_val.jsonl declares 2"),
        ("val.jsonl test.jsonl", "no split 'train'"),
    ],
)
def test_names_that_leave_a_doubt_are_refused(tmp_path, names, message):
    fill(tmp_path, names.replace("jsonl ", "jsonl|").split("|"))
    with pytest.raises(DataError, match=message):
        mixture(tmp_path)


@pytest.mark.parametrize(
    "names",
    ["train.bin val.bin prepare.py meta.pkl input.txt readme.md", "fineweb_train_000001.bin fineweb_val_000000.bin"],
    ids=["nanoGPT", "llm.c"],
)
def test_token_files_have_splits_too(tmp_path, names):
    for token, name in enumerate(names.split(), 1):
        np.full(24 * 17, token, np.uint16).tofile(tmp_path / name)
    data = mixture(tmp_path, data__repeat=False)
    assert tokens_of(take(data)) == [1] * 24 * 17
    assert set(data.sources[0].validation.tolist()) == {2}
