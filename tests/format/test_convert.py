import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sharded_sf.format import writer
from sharded_sf.format.convert import consolidate_checkpoint, export_model, shard_checkpoint
from sharded_sf.format.errors import CheckpointError
from sharded_sf.format.layouts import parse_size
from sharded_sf.format.manifest import read_manifest
from sharded_sf.format.reader import Reader
from sharded_sf.format.verify import verify_checkpoint
from tests.format.samples import (
    CONFIG,
    SLOTS,
    assert_same_bits,
    elements,
    random_pieces,
    read_plainly,
    snapshot,
    write_sample,
)


@pytest.fixture(autouse=True)
def small_jobs(monkeypatch):
    monkeypatch.setattr(writer, "JOB_BYTES", 96)


def expected_model(folder):
    slots, model = read_plainly(folder), {}
    for name, slot in slots:
        if slot in ("x", "weight") and not name.startswith("@"):
            model[name] = slots[name, slot]
        elif slot == "d":
            d = slots[name, "d"].float() / (256 if slots[name, "d"].dtype == torch.float16 else 1)
            model[name] = slots[name, "y"] + torch.tensor(1 - 0.9) * d
    return model


@pytest.mark.parametrize("storage", SLOTS)
@pytest.mark.parametrize("seed", range(3))
def test_there_and_back_loses_no_bit(tmp_path, seed, storage):
    arrays = write_sample(tmp_path / "a", seed, storage)
    assert_same_bits(read_plainly(tmp_path / "a"), arrays)
    consolidate_checkpoint(tmp_path / "a", tmp_path / "b", max_shard_size=("5GB", 300, 1)[seed])
    shard_checkpoint(tmp_path / "b", tmp_path / "c", ranks=2 + 3 * seed)
    assert_same_bits(read_plainly(tmp_path / "c"), arrays)
    verify_checkpoint(tmp_path / "b")
    before, after = verify_checkpoint(tmp_path / "a"), verify_checkpoint(tmp_path / "c")
    assert len(after.files) == 2 + 3 * seed
    assert vars(before) | {"files": None} == vars(after) | {"files": None}


@pytest.mark.parametrize("seed", range(10))
def test_any_piece_reads_from_any_layout(tmp_path, seed):
    arrays, rng = write_sample(tmp_path / "a", seed), np.random.default_rng(seed + 100)
    for (name, slot), array in arrays.items():
        for piece in random_pieces(rng, name, array.shape)[:4]:
            reader = Reader(tmp_path / "a", wanted={(name, slot): [piece]}, like_rank=(int(rng.integers(9)), 9))
            assert reader.read(slot, piece).tobytes() == elements(array, piece).tobytes()


@pytest.mark.parametrize("storage", SLOTS)
def test_consolidated_and_exported_folders_hold_x_under_the_models_names(tmp_path, storage):
    write_sample(tmp_path / "a", storage=storage)
    consolidate_checkpoint(tmp_path / "a", tmp_path / "b")
    export_model(tmp_path / "a", tmp_path / "from_sharded")
    export_model(tmp_path / "b", tmp_path / "from_whole")
    for folder in ("b", "from_sharded", "from_whole"):
        assert_same_bits(load_file(tmp_path / folder / "model.safetensors"), expected_model(tmp_path / "a"))
    state = {key for key in load_file(tmp_path / "b/optimizer.safetensors") if key.startswith("layer0")}
    assert state == {f"layer0.w.{slot}" for slot in SLOTS[storage] if slot not in ("x", "weight")}
    assert (tmp_path / "b/config.json").read_bytes() == CONFIG
    assert snapshot(tmp_path / "from_whole").keys() == {"model.safetensors", "config.json"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_export_casts_as_torch_does_and_splits_with_an_index(tmp_path, dtype):
    write_sample(tmp_path / "a")
    export_model(tmp_path / "a", tmp_path / "b", dtype=dtype, max_shard_size=100)
    index = json.loads((tmp_path / "b/model.safetensors.index.json").read_text())["weight_map"]
    exported = {name: load_file(tmp_path / "b" / file)[name] for name, file in index.items()}
    model = expected_model(tmp_path / "a")
    assert_same_bits(exported, {k: x.to(dtype) if x.is_floating_point() else x for k, x in model.items()})
    assert f"torch.{json.loads((tmp_path / 'b/config.json').read_text())['dtype']}" == str(dtype)


def test_export_refuses_to_overflow(tmp_path):
    write_sample(tmp_path / "a", edit_arrays=lambda arrays: arrays["layer0.w", "x"].fill(1e6))
    with pytest.raises(CheckpointError, match=r"layer0\.w has values too large for float16"):
        export_model(tmp_path / "a", tmp_path / "b", dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize("ranks", [1, 7, 1024])
def test_rank_files_are_about_equal(tmp_path, ranks):
    arrays = write_sample(tmp_path / "a")
    shard_checkpoint(tmp_path / "a", tmp_path / "b", ranks)
    files = [tmp_path / "b" / name for name in read_manifest(tmp_path / "b").files]
    sizes = [sum(tensor.nbytes for tensor in load_file(file).values()) for file in files]
    total = sum(array.nbytes for array in arrays.values())
    assert (len(sizes), sum(sizes)) == (ranks, total)
    assert all(abs(size - total / ranks) <= 12 for size in sizes)  # one element of z, x and v


@pytest.mark.parametrize(
    ("text", "nbytes"), [("5GB", 5 * 10**9), (" 1.5 gb", 15 * 10**8), ("512MiB", 2**29), ("2k", 2000), (7, 7)]
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "GB", "0", "-1", "5XB", "1,5GB", "nan"])
def test_bad_sizes(text):
    with pytest.raises(CheckpointError, match="not a size"):
        parse_size(text)
