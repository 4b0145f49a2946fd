"""Newton–Schulz iteration, beside what its polynomial does to each singular value."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sharded_sf.optim.matrices import polar
from tests import reference


def sample(seed, decay):
    """Two matrices of any aspect, whose k-th singular value is k^-decay."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = rng.sample([short := rng.randrange(8, 100), int(short * rng.choice([1, 1.4, 1.6, 2.7, 8]))], 2)
    left, _, right = torch.linalg.svd(torch.randn(2, *shape, generator=generator), full_matrices=False)
    return left * torch.arange(1.0, short + 1) ** -decay @ right


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_it_follows_the_polynomial(monkeypatch, seed, dtype, tolerance):
    monkeypatch.setattr(polar, "working_dtype", lambda device: dtype)
    monkeypatch.setattr(polar, "_CPU_BATCH", 4000)  # some of the samples are split
    matrices = sample(seed, decay=seed % 3 / 2).to(dtype)
    expected = 3 * reference.polar(matrices.double())
    polar.orthogonalise_(matrices, 3.0)
    assert (matrices - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("decay", [1, 2, 30])
def test_rounding_never_blows_up_a_matrix_of_low_rank(monkeypatch, seed, decay):
    monkeypatch.setattr(polar, "working_dtype", lambda device: torch.bfloat16)
    matrices = sample(seed, decay)
    polar.orthogonalise_(matrices, 1.0)
    assert torch.linalg.matrix_norm(matrices, 2).max() < 1.25  # the polynomial's own peak is 1.202


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_no_size_of_the_input_gives_a_large_output(monkeypatch, seed, dtype):
    """The squares of very small elements vanish, and those of very large ones overflow."""
    monkeypatch.setattr(polar, "working_dtype", lambda device: dtype)
    sizes = torch.logspace(-46, 37, 84, dtype=torch.float64)
    matrices = (sizes[:, None, None] * sample(seed, decay=0)[0]).float()
    polar.orthogonalise_(matrices, 1.0)
    assert matrices.abs().max() < 1.25


@pytest.mark.parametrize("shape", [(16, 16), (20, 16), (16, 48), (64, 16)])
def test_the_plan_counts_the_multiplications_that_are_made(shape):
    with FlopCounterMode(display=False) as counter:
        polar.orthogonalise_(torch.ones(1, *shape), 1.0)
    assert counter.get_total_flops() == 2 * polar.multiplications(*shape)
