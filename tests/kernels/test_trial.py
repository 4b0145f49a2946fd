"""A GPU's kernel is tried before its first use. Without a GPU, Triton's interpreter stands in for one."""

from unittest import mock

import pytest
import torch

import sharded_sf
from sharded_sf.kernels import gpu, trial
from tests.kernels.test_backends import CASES, GPU, exercise, on
from tests.optim.helpers import assert_identical, snapshot, train, weights

pytestmark = pytest.mark.usefixtures("exact_square_root")


@pytest.fixture
def verdicts(monkeypatch):
    monkeypatch.setattr(trial, "DEVICE_TYPES", {GPU})
    monkeypatch.setattr(trial, "verdicts", {})
    return trial.verdicts


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [*CASES, ("StableAdamW", torch.float32, {}), ("RefinedSFMuon", torch.bfloat16, {"storage": "compact"})],
    ids=str,
)
def test_sound_kernels_pass(kind, dtype, options, verdicts):
    exercise("triton", kind, dtype, options)
    assert verdicts and not any(verdicts.values())


def cannot_build(name, program):
    raise RuntimeError("Failed to find C compiler")


def with_a_wrong_product(name, program, build=gpu.build.__wrapped__):
    with mock.patch.dict(gpu._SYMBOLS, mul="+"):
        return build(name, program)


@pytest.mark.parametrize(("build", "cause"), [(cannot_build, "find C compiler"), (with_a_wrong_product, "disagrees")])
def test_a_faulty_kernel_gives_way_to_the_eager_backend(build, cause, verdicts, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "build", build)
    found = exercise("triton", *CASES[0])
    assert [cause in record.getMessage() for record in caplog.records if record.name == trial.__name__] == [True]
    verdicts.clear()
    assert_identical(found, exercise("numba", *CASES[0]))


@pytest.mark.parametrize("backend", ["triton", "numba", "eager"])
@pytest.mark.parametrize("kind", ["RefinedSFAdamW", "RefinedSFMuon", "StableAdamW"])
def test_a_step_behind_a_closed_gate_leaves_no_trace(backend, kind):
    def run(with_bad_steps):
        with on(backend) as device:
            params = [torch.nn.Parameter(weight.detach().to(device)) for weight in weights((2, gpu.BLOCK + 9), (5,))]
            optimizer = getattr(sharded_sf, kind)(params, lr=0.01, weight_decay=0.1)
            for step in range(3):
                if with_bad_steps:
                    for param in params:
                        param.grad = torch.full_like(param, torch.nan)
                    with optimizer.stepping_only_if(torch.tensor(False, device=device)) as take_back:
                        optimizer.step()
                    take_back()
                    with optimizer.stepping_only_if(torch.tensor(True, device=device)):
                        train(optimizer, [step])
                else:
                    train(optimizer, [step])
            return snapshot(optimizer)

    assert_identical(run(True), run(False))
