"""It behaves as a torch optimizer should, and refuses what it cannot do."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import sharded_sf
from tests.optim.helpers import assert_identical, each_storage, give_gradients, make, snapshot, train, weights, x_of


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1.0),
        ("lr", float("nan")),
        ("lr", "1e-3"),
        ("betas", (1.0, 0.9)),
        ("betas", (0.9, -0.1)),
        ("betas", 0.9),
        ("eps", 0.0),
        ("weight_decay", -0.1),
        ("warmup_steps", -1),
        ("warmup_steps", 0.05),
        ("decoupling_c", 0),
        ("storage", "small"),
        ("inner_momentum", 1.0),
    ],
)
def test_a_bad_hyperparameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        make(**{name: value})
    params, optimizer = make()
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": weights(), name: value})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups[0][name] = value
    give_gradients(params, 0)
    with pytest.raises(ValueError, match=name):
        optimizer.step()
    assert not optimizer.state


def test_c_of_zero_points_to_none():
    with pytest.raises(ValueError, match="None for the original"):
        make(decoupling_c=0)


def test_a_complex_parameter_is_named():
    with pytest.raises(TypeError, match=r"'phase'.*complex"):
        sharded_sf.RefinedSFAdamW([("phase", torch.zeros(2, dtype=torch.cfloat, requires_grad=True))])


def test_a_sparse_gradient_is_named_before_anything_changes():
    dense, table = weights()
    optimizer = sharded_sf.RefinedSFAdamW([{"params": [("dense", dense)]}, {"params": [("table", table)]}])
    train(optimizer, 2)
    before = snapshot(optimizer)
    table.grad = table.grad.to_sparse()
    with pytest.raises(TypeError, match=r"'table'.*sparse"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("storage", ["lean", "compact"])
def test_bare_fp16_needs_full_storage(storage):
    _, optimizer = make(storage, torch.float16)
    with pytest.raises(TypeError, match="float16"):
        train(optimizer, 1)
    assert not optimizer.state


@each_storage
def test_closure_and_gradients_left_alone(storage):
    (param, _), optimizer = make(storage)

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    start = param.detach().clone()
    assert optimizer.step(closure) == start.square().sum()
    assert_identical(param.grad, 2 * start)
    assert not torch.equal(param, start)


@each_storage
def test_modes(storage):
    params, optimizer = make(storage)
    optimizer.eval()
    optimizer.eval()
    assert_identical(params, weights())
    with pytest.raises(RuntimeError, match="eval mode"):
        train(optimizer, 1)
    optimizer.train()
    train(optimizer, 5)
    before = snapshot(optimizer)
    with pytest.raises(KeyError), sharded_sf.averaged(optimizer):
        with sharded_sf.averaged(optimizer):
            pass
        assert not optimizer.training
        assert not torch.equal(params[0], before[0]["weight"])
        raise KeyError
    assert optimizer.training
    assert_identical(snapshot(optimizer), before)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        version = params[0]._version
        optimizer.train()
    assert not trace.events()
    assert params[0]._version == version


@each_storage
def test_switching_inside_autocast_and_inference_mode(storage):
    model, inputs = torch.nn.Linear(8, 8), torch.randn(2, 8)
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), lr=0.5, decoupling_c=None, storage=storage)
    train(optimizer, 5)
    weight, bias = x_of(optimizer)
    with torch.autocast("cpu"):
        at_y = model(inputs)
        with sharded_sf.averaged(optimizer):
            assert_identical(model(inputs), torch.nn.functional.linear(inputs, weight, bias))
        assert_identical(model(inputs), at_y)
    with torch.inference_mode():
        optimizer.eval()
    optimizer.train()
    train(optimizer, 1)


def test_autograd_notices_a_step():
    (param, _), optimizer = make()
    loss = param.square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_storage
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_copies_go_on_alike(storage, duplicate):
    params, optimizer = make(storage)
    sharded_sf.attach(torch.nn.ParameterList(params), optimizer)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    train(optimizer, 5)
    optimizer.eval()
    twin = duplicate(optimizer)
    for one in optimizer, twin:
        one.train()
        train(one, range(5, 8))
    assert_identical(snapshot(twin), snapshot(optimizer))


def test_a_step_inside_a_compiled_function():
    (_, eager), (params, optimizer) = make(), make()
    train(eager, 6)

    @torch.compile(backend="eager")
    def step():
        optimizer.step()

    for index in range(6):
        give_gradients(params, index)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            step()
    assert_identical(snapshot(optimizer), snapshot(eager))


def test_attach_allocates_but_never_resets():
    params, optimizer = make()
    model = torch.nn.ParameterList(params)
    assert not optimizer.state_dict()["state"]
    assert not optimizer.state
    assert sharded_sf.attach(model, optimizer) is optimizer
    assert all(optimizer.state[param]["v"].shape == param.shape for param in params)
    train(optimizer, 3)
    before = snapshot(optimizer)
    sharded_sf.attach(model, optimizer)
    assert_identical(snapshot(optimizer), before)


def test_attach_refuses_strangers():
    params, optimizer = make()
    with pytest.raises(ValueError, match="not the model's"):
        sharded_sf.attach(torch.nn.Linear(2, 2), optimizer)
    with pytest.raises(TypeError, match="AdamW, which is not one of"):
        sharded_sf.attach(torch.nn.ParameterList(params), torch.optim.AdamW(params))


def test_sophia_needs_its_batch_size_and_gradients():
    with pytest.raises(ValueError, match="tokens_per_step"):
        sharded_sf.Sophia(weights()).update_hessian()
    with pytest.raises(RuntimeError, match="estimating_hessian"):
        sharded_sf.Sophia(weights(), tokens_per_step=8).update_hessian()


def test_imports_stay_light():
    program = """
import sys, sharded_sf
assert "torch" not in sys.modules
import torch
model = torch.nn.Linear(2, 2)
optimizer = sharded_sf.attach(model, sharded_sf.RefinedSFAdamW(model.parameters()))
model(torch.ones(2)).sum().backward()
optimizer.step()
optimizer.eval()
assert not {"deepspeed", "transformers", "datasets"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_stub_has_every_public_name():
    stub = Path(sharded_sf.__file__).with_suffix(".pyi").read_text()
    for name in sharded_sf.__all__:
        assert getattr(sharded_sf, name).__name__ == name
        assert f" {name} as {name}" in stub
