"""Optimizers that are dropped, replaced or wrapped, and weights that are replaced under them."""

import copy
import gc
import weakref

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import sharded_sf
from tests.engines import Setup, deepspeed_config, ready_deepspeed, slopes, start
from tests.following.support import OPTIONS, Net, loss_of, shown, train, trained, weights
from tests.optim.helpers import assert_identical, each_storage


def is_plain(model):
    return all(
        vars(part).keys() == vars(twin).keys() for part, twin in zip(model.modules(), Net().modules(), strict=True)
    ) and not any(part._forward_pre_hooks or part._state_dict_pre_hooks for part in model.modules())


@each_storage
def test_a_discarded_optimizer_leaves_x_and_no_trace(storage):
    model, optimizer = trained(storage)
    state = weakref.ref(optimizer.state[model.scale]["v"])
    del optimizer
    assert state() is None and is_plain(model)
    loss_of(model)
    assert shown(model) == "x"


@pytest.mark.parametrize("event", [loss_of, lambda model: model.state_dict()])
def test_one_that_only_the_garbage_collector_finds(event):
    model, optimizer = trained()
    optimizer.cycle, gone = optimizer, weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert gone() is None
    event(model)
    assert shown(model) == "x"
    loss_of(model)
    assert shown(model) == "x" and is_plain(model)


@each_storage
def test_a_new_optimizer_starts_from_x(storage):
    model, old = trained(storage)
    twin = copy.deepcopy(trained(storage)[0])
    runs = [(one, sharded_sf.RefinedSFAdamW(one.parameters(), **OPTIONS)) for one in (model, twin)]
    for run in runs:
        train(*run, 3)
    assert_identical(model.state_dict(), twin.state_dict())
    with pytest.raises(RuntimeError, match="another optimizer has taken these weights over"):
        train(model, old)


def test_train_takes_the_model_back():
    model, optimizer = trained()
    sharded_sf.RefinedSFAdamW(model.parameters())
    optimizer.train()
    train(model, optimizer)
    assert shown(model.state_dict().values(), 5) == "x"


def test_another_kind_of_optimizer_starts_from_x_and_is_left_alone():
    model, _kept = trained()
    successor = torch.optim.SGD(model.parameters(), lr=0.0)
    train(model, successor)
    assert shown(model) == "x"
    successor.param_groups[0]["lr"] = 0.1
    train(model, successor)
    expected = weights(model)
    assert_identical(list(model.state_dict().values()), expected)


def test_two_optimizers_share_a_model():
    model = Net()
    first, *rest = model.parameters()
    optimizers = [sharded_sf.RefinedSFAdamW(part, **OPTIONS) for part in ([first], rest)]
    for _ in range(4):
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    assert shown(copy.deepcopy(model)) == "x"
    with sharded_sf.unaveraged(optimizers):
        assert shown(model) == "y"


def test_weights_replaced_by_a_load_are_refused():
    model, optimizer = trained()
    model.load_state_dict(Net().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="parameters were replaced"):
        train(model, optimizer)


def refuses_on_ranks():
    model, optimizer = trained(wrap=lambda model: setattr(model, "scale", torch.nn.Parameter(torch.ones(1))) or model)
    fully_shard(model)
    with pytest.raises(RuntimeError, match="sharded after the optimizer had trained it"):
        model.state_dict()
    optimizer.param_groups[0]["params"] = list(model.parameters())  # as Accelerate does
    with pytest.raises(RuntimeError, match="parameters were replaced"):
        train(model, optimizer)

    model = Net()
    wrapper = ZeroRedundancyOptimizer(model.parameters(), sharded_sf.RefinedSFAdamW)
    for use in (
        wrapper.step,
        sharded_sf.averaged(wrapper).__enter__,
        lambda: sharded_sf.save_checkpoint("", model, wrapper),
    ):
        with pytest.raises(TypeError, match="does not support ZeroRedundancyOptimizer"):
            use()


def test_what_would_lose_state_or_mix_points_is_refused(ranks):
    ranks(2).run(refuses_on_ranks)


def deepspeed_takes_over():
    first = start(Setup("none"), attach=False, **OPTIONS)
    for step in 1, 2, 3:
        first.step(step)
    x = first.validate()
    idle = torch.optim.SGD(first.module.parameters(), lr=0.0)
    engine, *_ = ready_deepspeed().initialize(
        model=first.module, optimizer=idle, config=deepspeed_config(Setup("zero2"))
    )
    for step in 1, 2:
        engine.backward(engine(slopes(step)))
        engine.step()
    engine(slopes(3))
    assert_identical(first.module.seen, x)
    assert not first.bare.hooks.are_on


def test_an_optimizer_under_deepspeed_is_left_alone_too(ranks):
    ranks(2).run(deepspeed_takes_over)
