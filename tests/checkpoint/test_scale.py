"""A rank's work in a load and a save, in jobs of up to 8,192 ranks on the fake process group."""

import functools

import pytest
import torch

import sharded_sf
from benchmarks import scale
from sharded_sf.optim.entries import local


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def saved(engine, ranks):
        scale.write_checkpoint(folder := tmp_path_factory.mktemp("scale") / "checkpoint", engine, ranks)
        return folder

    return saved


def work_of(checkpoint, engine, rank, ranks):
    """Also checks what was loaded."""
    work, model = scale.one_ranks_work(checkpoint, engine, rank, ranks)
    shards = scale.SHARDS[engine](ranks)
    for name, weight in model.named_parameters():
        rows = -(-len(weight) // shards)
        expected = torch.arange(weight.numel()).view(weight.shape)[rank % shards * rows :][:rows]
        assert local(weight).equal(expected.float()), name
    return work


@pytest.mark.parametrize(
    ("engine", "saving", "loading", "most_headers"),
    [
        ("FSDP2", 1024, 1024, 2),
        ("FSDP2", 1024, 1016, 10),
        ("FSDP2", 8192, 8184, 10),
        ("HSDP", 1024, 1024, 20),
        ("HSDP", 1024, 1016, 20),
        ("DDP", 1024, 1016, 10),
    ],
)
def test_a_rank_opens_a_few_files_and_exchanges_as_much_as_in_a_small_job(saved, engine, saving, loading, most_headers):
    small = work_of(saved(engine, 16), engine, 9, 16)
    for rank in loading // 3, loading - 2:
        work = work_of(saved(engine, saving), engine, rank, loading)
        assert work["load"].headers <= most_headers
        assert [stage.exchanges for stage in work.values()] == [stage.exchanges for stage in small.values()]


@pytest.mark.parametrize("ranks", [8, 1024])
def test_a_rank_reads_little_more_than_its_share_of_a_consolidated_checkpoint(saved, ranks, tmp_path):
    sharded_sf.consolidate_checkpoint(saved("FSDP2", 16), tmp_path / "whole")
    share = sharded_sf.read_manifest(tmp_path / "whole").nbytes / ranks
    read = work_of(tmp_path / "whole", "FSDP2", ranks // 3, ranks)["load"].bytes_read
    assert share <= read <= max(4 * share, len(scale.SHAPES) * 2**19)
