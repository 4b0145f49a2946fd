"""CSV files, folders and token files, as users have them."""

import csv
import gzip
import shutil
import subprocess

import pytest
import zstandard

from sharded_sf.pretrain.config import SourceConfig
from sharded_sf.pretrain.data.documents import read_documents
from sharded_sf.pretrain.data.locate import file_parts, find_files
from sharded_sf.pretrain.errors import ConfigError, DataError
from tests.pretrain.support import documents, mixture, write_jsonl


def parts_of(path):
    return file_parts(find_files(str(path)), SourceConfig())


def texts_in(path):
    return [passage.text for passage, _ in read_documents(parts_of(path))]


def test_csv_gives_each_text_as_it_is_and_resumes_after_any_row(tmp_path):
    texts = ["NA", "None", "null", "007", 'a, "b"\n\nc', "long " * 40_000]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(text.replace("\n", "\r\n") for text in texts)])
    assert texts_in(tmp_path) == texts
    for done, (_, place) in enumerate(read_documents(parts_of(tmp_path)), 1):
        assert [passage.text for passage, _ in read_documents(parts_of(tmp_path), place)] == texts[done:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,id\none, two,1\n", "line 2: the row has 3 fields, and the header 2"),
        ('text,id\n"a\nb",1\nc\n', "line 4: the row has 1 fields"),
        ('text\na\n"open\nb\n', "line 3: the row's quotes"),
        ("text,text\na,b\n", "line 1: several columns"),
        ("body\na\n", "line 1: there is no column 'text'"),
        ("id;text\n1;a, b\n", "line 1: .*save it with commas"),
    ],
)
def test_a_csv_row_that_does_not_fit_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(DataError, match=f"a.csv, {message}"):
        texts_in(tmp_path)


@pytest.mark.parametrize("pattern", ["data", "data/*"])
def test_a_folder_gives_all_its_data_and_names_the_rest(tmp_path, pattern, caplog):
    folder = write_jsonl(tmp_path / "data/a.jsonl", ["a"]).parent
    (folder / "b.jsonl.zstd").write_bytes(zstandard.compress(b'{"text": "b"}'))
    (folder / "c.JSONL.GZ").write_bytes(gzip.compress(b'{"text": "c"}'))
    (folder / "d").symlink_to(write_jsonl(tmp_path / "elsewhere/d.jsonl", ["d"]).parent)
    (folder / "d/loop").symlink_to(tmp_path / "elsewhere")
    (folder / "latest.jsonl").symlink_to("a.jsonl")
    (folder / "README.txt").write_text("notes")
    assert texts_in(tmp_path / pattern) == ["a", "b", "c", "d"]
    assert all(name in caplog.text for name in ("README.txt", "latest.jsonl", "loop"))


@pytest.mark.parametrize("pattern", ["", "*"])
def test_what_may_be_data_and_cannot_be_read_is_refused(tmp_path, pattern):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    write_jsonl(tmp_path / "part-0003", ["b"])
    with pytest.raises(DataError, match="part-0003: cannot tell the format"):
        texts_in(tmp_path / pattern)
    (tmp_path / "b.jsonl").symlink_to("gone")
    with pytest.raises(DataError, match=r"b\.jsonl is a link to gone"):
        texts_in(tmp_path / pattern)


def test_plain_files_say_how_to_drop_a_split(text):
    with pytest.raises(ConfigError, match=r"--data\.validation_split null"):
        mixture(text, data__validation_split="validation")


COMPRESSORS = {
    "gzip": ".gz",
    "pigz": ".gz",
    "bzip2": ".bz2",
    "pbzip2": ".bz2",
    "xz": ".xz",
    "xz -T2 --block-size=4096": ".xz",
    "lz4": ".lz4",
    "zstd": ".zst",
    "zstd --long": ".zst",
    "zstd --long=31": ".zst",
    "pzstd": ".zst",
}


@pytest.mark.parametrize("command", COMPRESSORS)
def test_compressed_text_is_read_as_its_tool_writes_it(tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("the tool is not installed")
    texts = documents(2000)
    content = write_jsonl(tmp_path / "plain.jsonl", texts).read_bytes()
    compressed = subprocess.run([*command.split(), "-c"], input=content, capture_output=True, check=True).stdout
    file = tmp_path / f"a.jsonl{COMPRESSORS[command]}"
    file.write_bytes(compressed * 2)  # as `cat` joins two files
    assert texts_in(file) == texts * 2
    file.write_bytes(compressed + compressed[:-3])
    with pytest.raises(DataError, match="cannot read"):
        texts_in(file)
