"""Damaged or false files give an error that names them, and never a wrong result or another exception."""

import os
import random
import re
import shutil

import numpy as np
import pytest

from sharded_sf.format import manifest as manifest_module
from sharded_sf.format.convert import consolidate_checkpoint, shard_checkpoint
from sharded_sf.format.describe import as_text, inspect_checkpoint
from sharded_sf.format.errors import CheckpointError
from sharded_sf.format.manifest import FileInfo, Manifest, TensorInfo, rank_state_name, read_manifest
from sharded_sf.format.verify import verify_checkpoint
from sharded_sf.pieces import Piece
from tests.format.samples import SLOTS, edit_header, edit_manifest, flip_bit, snapshot, write_sample

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**40, 2**70, 0.5, float("nan"), "", "x", "../x", [], [2**62] * 3, {}]


@pytest.fixture
def sample(tmp_path):
    write_sample(tmp_path / "sample")
    return tmp_path / "sample"


@pytest.fixture(params=["sharded", "consolidated"])
def either(request, sample):
    if request.param == "sharded":
        return sample
    consolidate_checkpoint(sample, sample.with_name("whole"), max_shard_size=600)
    return sample.with_name("whole")


def assert_named(folder, name):
    for operation in (verify_checkpoint, lambda src: shard_checkpoint(src, folder.with_name("out"), 2)):
        with pytest.raises(CheckpointError, match=re.escape(name)):
            operation(folder)
    assert not any("out" in path.name for path in folder.parent.iterdir())


def test_a_flipped_bit_anywhere(either):
    rng = random.Random(0)
    for name, content in snapshot(either).items():
        for byte in (0, 7, len(content) - 1, *rng.sample(range(len(content)), 5)):
            flip_bit(either / name, byte, rng.randrange(8))
            assert_named(either, name)
            (either / name).write_bytes(content)


def test_a_cut_longer_or_missing_file(either):
    for name, content in snapshot(either).items():
        for damaged in (content[:-1], content[:3], b"", content + b"\n"):
            (either / name).write_bytes(damaged)
            assert_named(either, name)
        (either / name).unlink()
        assert_named(either, name)
        (either / name).write_bytes(content)


def test_a_file_from_another_save_of_the_same_values(sample, tmp_path):
    write_sample(tmp_path / "other")
    ours, theirs = (next(folder.glob("*rank-00001*")) for folder in (sample, tmp_path / "other"))
    shutil.copy(theirs, ours)
    assert_named(sample, ours.name)


def test_a_pipe_in_a_files_place(sample):
    file = next(sample.glob("*rank-00001*"))
    file.unlink()
    os.mkfifo(file)
    assert_named(sample, file.name)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([Piece.flat("layer0.w", (9, 11), 0, 98)], r"no file has 1 elements of layer0\.w"),
        ([Piece.flat("layer0.w", (9, 11), 0, 50), Piece.flat("layer0.w", (9, 11), 49, 98)], "same elements"),
        ([Piece.box("layer0.w", (9, 11), (0, at), (9, n)) for at, n in ((0, 5), (4, 6))], "same elements"),
        ([Piece.whole("layer0.w", (9, 11))] * 2, "same elements"),
    ],
)
def test_gaps_and_overlaps_also_where_they_cancel(tmp_path, pieces, message):
    def with_ours(others):
        return [piece for piece in others if piece.name != "layer0.w"] + pieces

    write_sample(tmp_path / "a", edit_pieces=with_ours)
    with pytest.raises(CheckpointError, match=message):
        verify_checkpoint(tmp_path / "a")


@pytest.mark.parametrize("slot", SLOTS["compact"])
def test_verify_finds_nan(tmp_path, slot):
    write_sample(tmp_path / "a", storage="compact", edit_arrays=lambda a: a["layer0.w", slot].put(98, np.nan))
    with pytest.raises(CheckpointError, match=rf"layer0\.w\.{slot} holds NaN"):
        verify_checkpoint(tmp_path / "a")


@pytest.mark.parametrize(("storage", "slot"), [(storage, slot) for storage in SLOTS for slot in SLOTS[storage]])
def test_verify_finds_infinity_in_what_is_trained(tmp_path, storage, slot):
    write_sample(tmp_path / "a", storage=storage, edit_arrays=lambda a: a["layer0.w", slot].put(98, -np.inf))
    with pytest.raises(CheckpointError, match=rf"layer0\.w\.{slot} holds an infinite value"):
        verify_checkpoint(tmp_path / "a")


@pytest.mark.parametrize("name", ["frozen", "unused"])
def test_verify_allows_infinity_in_what_is_not(tmp_path, name):
    write_sample(tmp_path / "a", edit_arrays=lambda a: a[name, "weight"].put(1, -np.inf))
    assert verify_checkpoint(tmp_path / "a").step == 7


@pytest.mark.parametrize("name", ["../x", "/x", "a/b", "..", ".", "", "a\\b", "x\0", "x\n", "manifest.json"])
@pytest.mark.parametrize("place", ["file", "companion", "stored companion"])
def test_names_stay_inside_the_folder(sample, name, place):
    def edit(document):
        if place == "file":
            document["files"][name] = {"size": 1, "header_hash": ""}
        elif place == "companion":
            document["companions"][name] = document["companions"]["config.json"]
        else:
            document["companions"]["config.json"]["file"] = name

    edit_manifest(sample, edit)
    with pytest.raises(CheckpointError, match=r"plain name|is taken"):
        read_manifest(sample)


def test_claims_beyond_the_files(sample):
    edit_manifest(sample, lambda document: document["tensors"]["frozen"].update(shape=[2**20, 2**20]))
    with pytest.raises(CheckpointError, match="the files hold only"):
        read_manifest(sample)


def test_a_newer_version(sample):
    manifest = sample / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(CheckpointError, match="format version 3"):
        read_manifest(sample)


def test_limits(sample, monkeypatch):
    monkeypatch.setattr(manifest_module, "MAX_TENSORS", 3)
    with pytest.raises(CheckpointError, match="11 tensors, and the limit is 3"):
        read_manifest(sample)
    os.truncate(sample / "manifest.json", 2**36)
    with pytest.raises(CheckpointError, match="limit is 67108864"):
        read_manifest(sample)
    (sample / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(CheckpointError, match="damaged"):
        read_manifest(sample)


def test_the_limits_hold_a_trillion_parameters_on_16384_ranks():
    counters = {"step": 10**6, "warmup_step": 2000, "weight_sum": 0.1 + 0.2, "beta1": 0.95}
    expert = TensorInfo("trainable", (2048, 7168), "bfloat16", SLOTS["full"], [], 0, counters)
    tensors = {f"model.layers.{n // 1152}.mlp.experts.{n % 1152}.gate_proj.weight": expert for n in range(70_000)}
    state = TensorInfo("rank_state", (20_000,), "uint8", {"weight": "uint8"})
    tensors |= {rank_state_name(rank): state for rank in range(16_384)}
    files = {f"save-{'0' * 16}-rank-{n:05}.safetensors": FileInfo(10**9, "0" * 16) for n in range(16_384)}
    manifest = Manifest(optimizer="", storage="full", groups=[{}], tensors=tensors, files=files, ranks=16_384)
    assert expert.numel * 70_000 > 10**12
    assert len(manifest.encode()) < manifest_module.MAX_MANIFEST_BYTES / 2


def mutate(rng, document):
    node = document
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)


@pytest.mark.parametrize("target", ["manifest", "header"])
def test_fuzz(tmp_path, target):
    folder, rng, refused = tmp_path / "a", random.Random(0), 0
    write_sample(folder, storage="compact", ranks=1)
    files, data_file = snapshot(folder), next(folder.glob("*.safetensors")).name
    for _ in range(300):
        if target == "manifest":
            edit_manifest(folder, lambda document: mutate(rng, document))
        else:
            edit_header(folder, data_file, lambda header: mutate(rng, header))
        try:
            as_text(inspect_checkpoint(folder))
            consolidate_checkpoint(folder, tmp_path / "b", overwrite=True)
        except CheckpointError:
            refused += 1
        for name in ("manifest.json", data_file):
            (folder / name).write_bytes(files[name])
    assert 100 < refused < 300
