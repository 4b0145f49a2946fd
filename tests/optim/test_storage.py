"""What lean and compact storage cost, and what they lose."""

import pytest
import torch

import sharded_sf
from benchmarks.long_runs import excess_losses
from tests.optim.helpers import assert_identical, make, train, x_of


def held_bytes(optimizer):
    params = optimizer.param_groups[0]["params"]
    tensors = [*params, *(t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t))]
    return sum(tensor.nbytes for tensor in tensors) / sum(param.numel() for param in params)


@pytest.mark.parametrize(
    ("storage", "dtype", "expected"),
    [
        ("full", torch.float32, 16),
        ("lean", torch.float32, 12),
        ("compact", torch.float32, 8),
        ("full", torch.bfloat16, 14),
        ("lean", torch.bfloat16, 12),
        ("compact", torch.bfloat16, 8),
    ],
)
def test_bytes_for_a_parameter(storage, dtype, expected):
    _, optimizer = make(storage, dtype)
    train(optimizer, 3)
    keys = optimizer.state_dict()["state"][0].keys()
    with sharded_sf.averaged(optimizer):
        assert held_bytes(optimizer) == expected
        assert optimizer.state_dict()["state"][0].keys() == keys
    assert held_bytes(optimizer) == expected


def test_lean_parks_y_in_one_buffer_that_it_reuses():
    _, optimizer = make("lean")
    addresses = []
    for _ in range(2):
        train(optimizer, 2)
        with sharded_sf.averaged(optimizer):
            parked = [entry["y"] for entry in optimizer.state_dict()["state"].values()]
            addresses.append([y.data_ptr() for y in parked])
    assert addresses[0] == addresses[1]
    assert addresses[0][1] - addresses[0][0] == 192, "35 numbers, rounded up to a cache line"
    assert [y.untyped_storage().nbytes() for y in parked] == [y.nbytes for y in parked], "or a pickle holds all of it"


def test_rounding_leaves_the_global_generator_alone():
    _, optimizer = make("compact")
    before = torch.get_rng_state()
    train(optimizer, 3)
    assert_identical(torch.get_rng_state(), before)


def side_by_side(steps, gradient, storages, start=None, size=4096, **options):
    """Runs from zero weights on the same gradients. The first, full storage in fp64, is the reference."""
    runs = []
    for storage, dtype in [("full", torch.float64), *((storage, torch.float32) for storage in storages)]:
        param = torch.nn.Parameter(torch.zeros(size, dtype=dtype))
        param.grad_dtype = None
        runs.append((param, sharded_sf.RefinedSFAdamW([param], storage=storage, **options)))
    for step in range(steps):
        shared = gradient(step)
        for param, optimizer in runs:
            param.grad = shared
            optimizer.step()
            if start and step == start[0]:
                optimizer.state[param].update(start[1])
    return runs


@pytest.mark.parametrize("drift", [0.0, 0.1])
def test_lean_stays_close_on_the_same_gradients(drift):
    generator = torch.Generator().manual_seed(0)
    bias = drift * torch.randn(1024, generator=generator)
    runs = side_by_side(20_000, lambda _: bias + torch.randn(1024, generator=generator), ["lean"], size=1024)
    exact, lean = (x_of(optimizer)[0] for _, optimizer in runs)
    assert (lean - exact).norm() < 1e-4 * exact.norm()


def test_with_the_loop_closed_no_storage_costs_loss():
    assert all(abs(ratio - 1) < 0.02 for ratio in excess_losses(5000, lr=1e-4).values())


@pytest.mark.parametrize("storage", ["full", "lean", "compact"])
def test_at_the_millionth_step_x_moves_as_in_float64(storage):
    """Weights near 1 at a rate of 1e-5: c·(z−x) is a hundredth of an fp32 step, and d's rounding a hundred times it."""
    generator, moves = torch.Generator().manual_seed(0), []
    start = 1 + torch.rand(4096, generator=generator) / 2
    gradients = 0.1 + torch.randn(3000, 4096, generator=generator)
    for weight, kind in (start.double(), "full"), (start.clone(), storage):
        optimizer = sharded_sf.RefinedSFAdamW([weight], lr=1e-5, storage=kind)
        for step, gradient in enumerate(gradients):
            weight.grad = gradient.to(weight.dtype)
            optimizer.step()
            if not step:
                first = weight.double().clone()
                optimizer.state[weight]["weight_sum"] = 1e6 * 1e-5**2
        moves.append(x_of(optimizer)[0] - first)
    exact, ours = moves
    assert ours.mean().item() == pytest.approx(exact.mean().item(), rel=0.02)
    assert (ours - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("lr", [1e-8, 1e-4, 0.1])
def test_compact_has_the_range_for_any_rate(lr):
    generator = torch.Generator().manual_seed(0)
    scales = torch.logspace(-14, 4, 4096)
    runs = side_by_side(
        300, lambda _: scales * (1 + torch.randn(4096, generator=generator)), ["compact"], lr=lr, eps=1e-20
    )
    exact, compact = (x_of(optimizer)[0] for _, optimizer in runs)
    assert (compact - exact).norm() < 0.01 * exact.norm()


def test_late_in_a_run_tiny_updates_still_add_up():
    """c is 1e-5, so d shrinks by a fiftieth of an fp16 step, and v by an eighth of a bf16 step."""
    late = {"weight_sum": 5e5 * 2e-3**2}
    runs = side_by_side(
        3100, lambda step: torch.full((4096,), float(step < 100)), ["compact"], start=(0, late), betas=(0.95, 0.9995)
    )
    assert runs[1][1].averaging_weight == pytest.approx(1e-5, rel=0.02)
    exact, compact = (x_of(optimizer)[0].mean().item() for _, optimizer in runs)
    assert compact == pytest.approx(exact, rel=0.01)
    exact, compact = (optimizer.state[param]["v"].double().mean().item() for param, optimizer in runs)
    assert compact == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("storage", ["full", "lean", "compact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_gradient_never_becomes_a_number(storage, dtype):
    (param, _), optimizer = make(storage, dtype)
    param.grad_dtype = None
    param.grad = torch.full(param.shape, 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # a GPU's NaN
    optimizer.step()
    assert param.isnan().all()


def test_leaving_compacts_range_is_loud():
    param = torch.nn.Parameter(torch.zeros(4))
    optimizer = sharded_sf.RefinedSFAdamW([param], lr=100.0, decoupling_c=None, storage="compact")
    param.grad = torch.ones(4)
    for _ in range(10):
        optimizer.step()
    assert not param.isfinite().any()
