import pytest
import torch

from sharded_sf.kernels import Launcher, rounding
from sharded_sf.kernels.ranges import read_range, write_range
from sharded_sf.optim.weights import read_exact, write_exact
from tests.optim.helpers import assert_identical


def run(function, **tensors):
    Launcher().run(function, {name: [tensor] for name, tensor in tensors.items()}, [{}])


def any_floats():
    bits = torch.randint(-(2**31), 2**31, (200_000,), generator=torch.Generator().manual_seed(0))
    ties = torch.arange(2**16) << 16 | 0x8000
    return torch.cat([bits, ties, torch.tensor([0x7FFFFFFF, -1, 0x7F800000])]).to(torch.int32).view(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nearest_is_torchs(dtype):
    exact = any_floats()
    weight = torch.empty_like(exact, dtype=dtype)
    run(write_exact, weight=weight, exact=exact)
    torch.testing.assert_close(weight, exact.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_correction_bits_make_a_bf16_weight_exact():
    exact = any_floats()
    pair = {"weight": exact.bfloat16(), "correction": torch.zeros_like(exact, dtype=torch.int16)}
    back = torch.empty_like(exact)
    run(write_exact, **pair, exact=exact)
    run(read_exact, **pair, exact=back)
    torch.testing.assert_close(back, exact, rtol=0, atol=1e-40, equal_nan=True)  # below bf16's least, it is zero


def round_both(e):
    e.store("fp16", rounding.stochastic_fp16(e.load("value"), e.position() * 0x10001, 1.0))
    e.store_bits("bf16", rounding.stochastic_bf16(e.load("value"), e.position() * 0x10001))


@pytest.mark.parametrize("value", [0.0, 1.0, 1.00001, -0.99999, 3.14159, 2**-14 * 0.9999, -1.3e-6, 2e-8, 60000.5])
def test_stochastic_rounding_is_unbiased_over_all_noise(value):
    values = torch.full((2**16,), value)
    rounded = {"fp16": values.half(), "bf16": values.bfloat16()}
    run(round_both, value=values, **rounded)
    for result in rounded.values():
        assert len(result.unique()) <= 2
        assert result.double().mean().item() == pytest.approx(values[0].item(), rel=1e-12, abs=2**-37)


@pytest.mark.parametrize("seed", range(20))
def test_ranges_of_strided_tensors(seed):
    torch.manual_seed(seed)
    tensor = torch.randn(4, 6, 5).permute(*torch.randperm(3))[:, :: seed % 2 + 1]
    start, stop = sorted(torch.randint(tensor.numel() + 1, (2,)).tolist())
    expected = tensor.flatten().clone()
    assert_identical(read_range(tensor, start, stop), expected[start:stop])
    expected[start:stop] = torch.arange(stop - start)
    write_range(tensor, start, expected[start:stop])
    assert_identical(tensor.flatten(), expected)
