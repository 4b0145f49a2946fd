"""The geometry of pieces, against numpy's own indexing."""

from math import prod

import numpy as np
import pytest

from sharded_sf.format.arrays import copy_overlap
from sharded_sf.pieces import Piece
from tests.format.samples import elements, random_pieces, random_shape


@pytest.mark.parametrize("seed", range(40))
def test_geometry(seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    indices = np.arange(prod(shape)).reshape(shape)
    sources = random_pieces(rng, "w", shape)
    for target in random_pieces(rng, "w", shape):
        held = elements(indices, target)
        assert elements(indices, target.simplified()).tolist() == held.tolist()
        assert elements(indices, target.part(1, 4)).tolist() == held[1:4].tolist()
        assert target.count_before(indices.size // 2) == (held < indices.size // 2).sum()
        if target.numel:
            assert target.span == (held[0], held[-1] + 1)
            assert target.simplified().is_flat == (held[-1] + 1 - held[0] == len(held))
        out = np.full(target.numel, -1)
        for source in sources:
            assert source.overlap(target) == len(np.intersect1d(elements(indices, source), held))
            copy_overlap(source, elements(indices, source), target, out)
        assert out.tolist() == held.tolist()


def test_a_flat_range_is_a_few_blocks():
    assert len(list(Piece.flat("w", (1000, 1000, 1000), 1, 10**9 - 1).blocks())) == 5
