"""Weights that change behind the optimizer's back: an edit is honoured, and a resume is no edit."""

import io

import pytest
import torch

import sharded_sf
from tests.optim.helpers import STORAGES, assert_identical, each_storage, make, snapshot, train, weights, x_of
from tests.reference import ScheduleFree

each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def through_a_file(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def set_weights(params, values):
    for param, value in zip(params, values, strict=True):
        param.data.copy_(value)


@pytest.mark.parametrize("storage", ["full", "lean"])
def test_a_clamped_weight_is_where_the_next_step_starts(storage):
    (param, _), optimizer = make(storage)
    reference = ScheduleFree(param)

    def clamp():
        reference.step(param.grad, **optimizer.param_groups[0])
        reference.move(reference.y.clamp(-0.5, 0.5) - reference.y)
        param.data.clamp_(-0.5, 0.5)

    train(optimizer, 20, clamp)
    torch.testing.assert_close(x_of(optimizer)[0].double(), reference.x, rtol=0, atol=1e-5)


@each_storage
@each_type
def test_evaluations_and_saves_leave_an_editing_run_alone(storage, dtype):
    def run(disturb):
        params, optimizer = make(storage, dtype)

        def after_step():
            params[0].data.mul_(0.9)
            if disturb:
                x_of(optimizer)
                optimizer.state_dict()

        train(optimizer, 10, after_step)
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


@each_storage
def test_an_edit_in_eval_mode_becomes_x(storage):
    params, optimizer = make(storage)
    train(optimizer, 10)
    gap = params[0].detach() - x_of(optimizer)[0]
    optimizer.eval()
    set_weights(params, weights(seed=5))
    optimizer.train()
    torch.testing.assert_close(x_of(optimizer), weights(seed=5), rtol=0, atol=1e-6)
    torch.testing.assert_close(params[0], weights(seed=5)[0] + gap, rtol=0, atol=1e-6)


@each_storage
def test_loading_x_in_train_mode_is_an_edit_too(storage):
    params, optimizer = make(storage)
    train(optimizer, 10)
    x, y = x_of(optimizer)[0], params[0].detach().clone()
    params[0].data.copy_(x)
    torch.testing.assert_close(x_of(optimizer)[0], x + (x - y), rtol=0, atol=1e-6)
    assert_identical(params[0].detach(), x)


@each_storage
def test_a_zeroed_bf16_weight_stays_finite(storage):
    params, optimizer = make(storage, torch.bfloat16)
    train(optimizer, 5)
    params[0].data.mul_(0.0)
    train(optimizer, 1)
    assert params[0].abs().max() < 0.01


@each_storage
def test_weights_made_after_attach_are_the_start(storage):
    (_, plain), (params, optimizer) = make(storage), make(storage)
    set_weights(params, [torch.nan, torch.nan])
    sharded_sf.attach(torch.nn.ParameterList(params), optimizer)
    optimizer.state_dict()
    set_weights(params, weights())
    for one in plain, optimizer:
        train(one, 3)
    assert_identical(snapshot(optimizer), snapshot(plain))


@each_storage
@each_type
@pytest.mark.parametrize("model_in_eval", [False, True])
@pytest.mark.parametrize("state_in_eval", [False, True])
@pytest.mark.parametrize("model_first", [False, True])
def test_resume_is_bit_for_bit(storage, dtype, model_in_eval, state_in_eval, model_first):
    params, unbroken = make(storage, dtype, warmup_steps=8, inner_momentum=0.5 * model_first)
    train(unbroken, 6)
    saved_weights = x_of(unbroken) if model_in_eval else through_a_file(params)
    (unbroken.eval if state_in_eval else unbroken.train)()
    saved_state = through_a_file(unbroken.state_dict())

    params, resumed = make(storage, dtype, seed=9, lr=1.0)
    loads = [lambda: set_weights(params, saved_weights), lambda: resumed.load_state_dict(saved_state)]
    for load in loads if model_first else loads[::-1]:
        load()
    assert resumed.training, "a load leaves the mode as it was"
    for optimizer in unbroken, resumed:
        optimizer.train()
        train(optimizer, range(6, 12))
    assert_identical(snapshot(resumed), snapshot(unbroken))


@each_storage
def test_an_editing_run_resumes_bit_for_bit(storage):
    params, unbroken = make(storage)
    train(unbroken, 6, lambda: params[0].data.mul_(0.9))
    fresh, resumed = make(storage, seed=9)
    set_weights(fresh, params)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    for optimizer in unbroken, resumed:
        train(optimizer, range(6, 9))
    assert_identical(snapshot(resumed), snapshot(unbroken))


@each_storage
@each_type
def test_loading_its_own_state_changes_nothing(storage, dtype):
    _, optimizer = make(storage, dtype)
    train(optimizer, 5)
    before = snapshot(optimizer)
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.train()
    assert_identical(snapshot(optimizer), before)


@each_storage
def test_a_model_saved_in_half_precision_is_put_right(storage):
    params, optimizer = make(storage)
    train(optimizer, 5)
    before, x = snapshot(optimizer), x_of(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    set_weights(params, [x[0].bfloat16(), x[1].half()])
    optimizer.train()
    assert_identical(snapshot(optimizer), before)


@each_storage
@pytest.mark.parametrize("use", ["train", "eval", "step"])
def test_weights_from_another_save_are_refused(storage, use):
    params, optimizer = make(storage, lr=1e-4)
    train(optimizer, 5)
    right, state = through_a_file(params), through_a_file(optimizer.state_dict())
    train(optimizer, [5])
    optimizer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="different saves"):
        getattr(optimizer, use)()
    set_weights(params, right)
    getattr(optimizer, use)()


@pytest.mark.parametrize("source", STORAGES)
@pytest.mark.parametrize("target", STORAGES)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_state_loads_into_another_storage(source, target, mode):
    saved, first = make(source, lr=0.1, decoupling_c=None) if mode == "eval" else make(source)
    train(first, 10)
    getattr(first, mode)()
    params, second = make(target)
    set_weights(params, saved)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.param_groups[0]["storage"] == target
    for optimizer in first, second:
        optimizer.train()
        train(optimizer, range(10, 13) if mode == "train" else [])
    torch.testing.assert_close(x_of(second), x_of(first), rtol=0, atol=2e-4 if "compact" in (source, target) else 1e-6)


def test_loaded_state_is_a_copy():
    (_, first), (params, second) = make(), make()
    train(first, 3)
    before = snapshot(first)
    set_weights(params, first.param_groups[0]["params"])
    second.load_state_dict(first.state_dict())
    train(second, 2)
    assert_identical(snapshot(first), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state[1].update(z=state[1]["z"].bfloat16()), "cast the state"),
        (lambda state: state[1].update(v=torch.zeros(9)), r"v has shape \(9,\)"),
        (lambda state: state[1].pop("x"), "lacks x"),
    ],
)
def test_spoilt_state_is_refused_whole(spoil, message):
    _, optimizer = make()
    train(optimizer, 2)
    saved = through_a_file(optimizer.state_dict())
    train(optimizer, 2)
    before = snapshot(optimizer)
    spoil(saved["state"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_adamw_state_points_to_import():
    params, optimizer = make()
    with pytest.raises(ValueError, match="sharded-sf import"):
        optimizer.load_state_dict(torch.optim.AdamW(params).state_dict())


def test_state_dropped_for_a_frozen_parameter_is_noticed():
    params, optimizer = make()
    train(optimizer, 2)
    saved = optimizer.state_dict()
    params[0].requires_grad_(False)
    del saved["state"][0]
    with pytest.raises(ValueError, match="freeze afterwards"):
        optimizer.load_state_dict(saved)


def test_a_gradient_taken_at_a_loaded_x_is_refused():
    params, optimizer = make(decoupling_c=None)
    train(optimizer, 5)
    x = x_of(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    set_weights(params, x)
    with pytest.raises(RuntimeError, match=r"Call optimizer.train\(\)"):
        train(optimizer, 1)


@pytest.mark.parametrize("storage", ["lean", "compact"])
def test_a_model_cast_from_bf16_in_mid_run(storage, tmp_path):
    params, optimizer = make(storage, torch.bfloat16)
    train(optimizer, 3)
    model = torch.nn.ParameterList(params).float()
    train(optimizer, 3)
    before = [param.detach().clone() for param in params]
    x_of(optimizer)
    sharded_sf.save_checkpoint(tmp_path, model, optimizer)
    sharded_sf.load_checkpoint(tmp_path, model, optimizer)
    assert_identical(params, before)
