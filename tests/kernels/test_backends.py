"""Triton, numba and eager torch give the same bits. Without a GPU, Triton runs in its interpreter."""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import sharded_sf
from sharded_sf.kernels import ElementRun, Launcher, batch, cpu, gpu
from tests.optim.helpers import assert_identical, give_gradients, snapshot, train, weights

GPU = "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def on(backend):
    """Yields the device to use."""
    with patch.object(batch, "backend", lambda device: {"numba": cpu, "triton": gpu, "eager": None}[backend]):
        yield GPU if backend == "triton" else "cpu"


def exercise(backend, kind, dtype, options):
    """Steps, edits, switches and a resume, on whole blocks, tails, and an unaligned and an empty tensor."""
    with on(backend) as device:
        tensors = [param.detach().to(device) for param in weights((2, gpu.BLOCK + 9), (5,), (0,), (2100,), dtype=dtype)]
        params = [torch.nn.Parameter(tensor) for tensor in (*tensors[:3], tensors[3][1:])]
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.03}]
        optimizer = getattr(sharded_sf, kind)(groups, lr=0.01, weight_decay=0.1, **options)
        train(optimizer, 2)
        if kind.startswith("Sophia"):
            optimizer.update_hessian()
        params[0].data.clamp_(-1, 1)
        with sharded_sf.averaged(optimizer):
            evaluated = snapshot(optimizer)
            params[1].data.add_(1)
        optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, [2])
        return evaluated, snapshot(optimizer)


CASES = [
    *(
        ("RefinedSFAdamW", dtype, {"storage": storage, "decoupling_c": None})
        for storage in ("full", "lean", "compact")
        for dtype in (torch.float32, torch.bfloat16)
    ),
    ("RefinedSFAdamW", torch.float16, {"decoupling_c": None}),
    ("RefinedSFAdamW", torch.float64, {"decoupling_c": None, "inner_momentum": 0.9}),
    ("Sophia", torch.bfloat16, {"tokens_per_step": 100}),
    ("SophiaGPlus", torch.float32, {"tokens_per_step": 100}),
]


@pytest.mark.usefixtures("exact_square_root")
@pytest.mark.parametrize("backend", ["triton", "eager"])
@pytest.mark.parametrize(("kind", "dtype", "options"), CASES, ids=str)
def test_same_bits(backend, kind, dtype, options):
    assert_identical(exercise(backend, kind, dtype, options), exercise("numba", kind, dtype, options))


@pytest.mark.parametrize("backend", ["triton", "eager"])
def test_stable_adamw_differs_only_by_the_order_of_its_sums(backend):
    results = [exercise(one, "StableAdamW", torch.float32, {}) for one in (backend, "numba")]
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def scale_and_sum(e):
    e.store("weight", e.load("weight") * e.factor())
    e.store_bits("position", e.position())
    e.add_to_sum(e.load("weight"))


@pytest.mark.parametrize("backend", ["numba", "triton", "eager"])
def test_runs_have_their_own_factors_totals_and_positions(backend):
    runs = [ElementRun(3, 4500, 2**32 + 10), ElementRun(0, 0, 0), ElementRun(4600, 7, 0)]
    with on(backend) as device:
        weight, position = torch.ones(4700, device=device), torch.zeros(4700, dtype=torch.int32, device=device)
        factors = torch.tensor([2.0, 9.0, 3.0], device=device)
        columns = {"weight": [weight], "position": [position]}
        totals = Launcher().run(scale_and_sum, columns, [{}], runs=lambda: [runs], factors=factors)
    assert totals.tolist() == [9000, 0, 21]
    assert weight.tolist() == [1] * 3 + [2] * 4500 + [1] * 97 + [3] * 7 + [1] * 93
    assert position[3:4503].tolist() == list(range(10, 4510))


def count_twice(e):
    weight = e.load("weight")
    e.add_to_sum(weight == 2)
    e.add_to_sum(weight * (weight != 2).choose(10, weight.like(0)))


@pytest.mark.parametrize("backend", ["numba", "triton", "eager"])
def test_totals_add_up_and_equality_is_by_element(backend):
    with on(backend) as device:
        weight = torch.tensor([1.0, 2.0, 2.0, 3.0], device=device).repeat(1000)
        assert Launcher().run(count_twice, {"weight": [weight]}, [{}]).tolist() == [42_000]


@pytest.mark.parametrize(
    "function", [lambda e: e.add_to_sum(e.scalar("rate") * 2), lambda e: e.add_to_sum(e.position())]
)
def test_a_total_on_which_backends_would_differ_is_refused(function):
    with pytest.raises(TypeError, match="can total only"):
        Launcher().run(function, {"weight": [torch.ones(3)]}, [{"rate": 1.0}])


def double_into_copy(e):
    e.store("copy", e.load("weight") * 2)


@pytest.mark.parametrize("offset", [0, 1])
def test_whole_blocks_that_are_written_past_the_cache(offset):
    (weight,) = weights((2 * cpu.BLOCK + 77,))
    copy = torch.zeros(len(weight) + 1, dtype=torch.bfloat16)[offset:][: len(weight)]
    Launcher().run(double_into_copy, {"weight": [weight], "copy": [copy]}, [{}])
    assert_identical(copy, (weight.detach() * 2).bfloat16())


def increment(e):
    e.store("weight", e.load("weight") + 1)


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_offsets_past_two_to_the_31(backend):
    with on(backend) as device:
        weight = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)  # untouched pages cost nothing
        weight[-64:] = 0
        Launcher().run(increment, {"weight": [weight]}, [{}], runs=lambda: [[ElementRun(2**31 + 8, 40, 0)]])
    assert weight[-64:].tolist() == [0] * 8 + [1] * 40 + [0] * 16


def test_threads_change_no_bit():
    def run(threads):
        torch.set_num_threads(threads)
        optimizer = sharded_sf.StableAdamW(weights((5 * cpu.BLOCK + 3,), (9,)))
        train(optimizer, 3)
        return snapshot(optimizer)

    before = torch.get_num_threads()
    try:
        assert_identical(run(3), run(1))
    finally:
        torch.set_num_threads(before)


def test_one_launch_and_no_new_program_for_new_shapes():
    train(sharded_sf.RefinedSFAdamW(weights((3,))), 2)
    programs = cpu._compile.cache_info().currsize
    params = weights(*[(size, 3) for size in range(1, 40)])
    optimizer = sharded_sf.RefinedSFAdamW([{"params": [param], "lr": i / 100} for i, param in enumerate(params)])
    train(optimizer, 1)
    with patch.object(cpu, "launch", wraps=cpu.launch) as launch:
        optimizer.step()
    assert launch.call_count == 1
    assert cpu._compile.cache_info().currsize == programs


@pytest.mark.parametrize("transposed_gradient", [False, True])
def test_a_step_makes_no_large_temporary(transposed_gradient):
    (param,) = weights((2048, 2048))
    optimizer = sharded_sf.RefinedSFAdamW([param])
    train(optimizer, 1)
    param.grad = param.grad.t() if transposed_gradient else param.grad
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        optimizer.step()
    assert max(event.self_cpu_memory_usage for event in trace.events()) <= param.nbytes / 16


def test_compiled_code_is_cached_on_disk(tmp_path):
    program = """
import sys, torch
from sharded_sf.kernels import cpu, element
program = element.trace(lambda e: e.store("a", e.load("a") * 2), ("a",), (torch.float32,))
print(len(cpu._compile(program.name, program).stats.cache_hits))
"""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert [subprocess.check_output([sys.executable, "-c", program], env=environment) for _ in "12"] == [b"0\n", b"1\n"]


def test_triton_kernels_compile_for_a_gpu():
    """The interpreter shows the logic. This shows that the real compiler vectorises, and fuses nothing."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", "tests.kernels.compile_for_gpu"], env=environment, check=True)


@pytest.mark.skipif(GPU == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("kind", ["RefinedSFAdamW", "Sophia", "StableAdamW"])
def test_a_step_never_waits_for_the_gpu(kind):
    params = [torch.nn.Parameter(param.detach().cuda()) for param in weights()]
    optimizer = getattr(sharded_sf, kind)(params)
    give_gradients(params, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(params[0].sum().item())
