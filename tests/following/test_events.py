"""What the weights show after each kind of event, with no call of this package but the constructor."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn

import sharded_sf
from tests.following.support import INPUTS, OPTIONS, Net, loss_of, shown, train, trained, validate, weights
from tests.optim.helpers import assert_identical, each_storage, snapshot


def without_gradients(function):
    with torch.no_grad():
        function()


def through_a_file(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


LOOKS = {
    "state_dict": lambda model: model.state_dict(),
    "a part's state_dict": lambda model: model.encoder[0].state_dict(),
    "a part's load": lambda model: model.head.load_state_dict({}, strict=False),
    "validation": validate,
    "inference mode": lambda model: torch.inference_mode()(model.eval())(INPUTS),
    "a part's validation": lambda model: without_gradients(lambda: model.eval().encoder(INPUTS)),
    "forward() itself": lambda model: without_gradients(lambda: model.eval().forward(INPUTS)),
    "deepcopy": copy.deepcopy,
}


@each_storage
@pytest.mark.parametrize("look", LOOKS)
def test_a_look_shows_x_until_a_gradient_is_wanted(storage, look):
    model, _ = trained(storage)
    y = weights(model)
    assert shown(y) == "y"
    LOOKS[look](model)
    assert shown(model) == "x"
    without_gradients(lambda: model.train()(INPUTS))
    assert shown(model) == "x"
    model.eval()(INPUTS)
    assert_identical(weights(model), y)


def test_what_is_no_look():
    model, optimizer = trained()
    without_gradients(lambda: model(INPUTS))
    optimizer.state_dict()
    model.eval()
    assert shown(model) == "y"


def test_a_state_dict_aliases_the_weights():
    model, _ = trained("lean")
    assert model.state_dict()["head.weight"].data_ptr() == model.head.weight.data_ptr()


@each_storage
@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_looks_changes_training(storage, seed):
    rng, (model, optimizer), (twin, undisturbed) = random.Random(seed), trained(storage, 0), trained(storage, 0)

    def holding(block):
        with block(optimizer):
            rng.choice(list(LOOKS.values()))(model)

    events = [
        *(lambda look=look: look(model) for look in LOOKS.values()),
        lambda: holding(sharded_sf.averaged),
        lambda: holding(sharded_sf.unaveraged),
        lambda: (optimizer.eval(), optimizer.train()),
        lambda: model.load_state_dict(copy.deepcopy(model.state_dict())),
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
    ]

    def disturb():
        for event in rng.choices(events, k=rng.randrange(3)):
            event()

    for _ in range(25):
        for _ in range(2):
            loss_of(twin).backward()
            loss_of(model).backward()
            for event in rng.choices(events[:-1], k=rng.randrange(2)):
                event()
        for one in optimizer, undisturbed:
            one.step()
            one.zero_grad()
        disturb()
    optimizer.train()
    assert_identical(snapshot(optimizer), snapshot(undisturbed))


@each_storage
def test_early_stopping_ends_with_the_best_model(storage):
    model, optimizer = trained(storage)
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer, 3)
    model.load_state_dict(best)
    assert_identical(model.state_dict(), best)
    optimizer.train()
    torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=2e-7)


@each_storage
@pytest.mark.parametrize("model_first", [False, True])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_plain_resume_is_exact(storage, model_first, steps_before):
    model, optimizer = trained(storage)
    saved = through_a_file({"optimizer": optimizer.state_dict(), "model": model.state_dict()})
    other, resumed = trained(storage, steps_before)
    for name in sorted(saved, reverse=not model_first):
        {"model": other, "optimizer": resumed}[name].load_state_dict(saved[name])
        other.state_dict()  # as torch's set_state_dict does, between the two
    assert shown(other.state_dict().values()) == "x"
    for pair in (model, optimizer), (other, resumed):
        train(*pair, 3)
    assert_identical(snapshot(resumed), snapshot(optimizer))


def test_explicit_modes_overrule_the_hooks():
    model, optimizer = trained()
    with sharded_sf.averaged(optimizer):
        loss_of(model)
        assert shown(model) == "x"
        with pytest.raises(RuntimeError, match="eval mode"):
            optimizer.step()
    assert shown(model) == "y"
    with sharded_sf.unaveraged(optimizer):
        assert shown(model.state_dict().values()) == "x", "a save is x even here"
        validate(model)
        assert shown(model) == "y"


def test_follow_false_leaves_only_the_explicit_switches():
    model, optimizer = trained()
    validate(model)
    sharded_sf.attach(model, optimizer, follow=False)
    for look in LOOKS.values():
        look(model)
        assert shown(model) == "y"
    with sharded_sf.averaged(optimizer):
        assert shown(model) == "x"
    sharded_sf.attach(model, optimizer)
    assert shown(model.state_dict().values()) == "x"


def inside_averaged(model, optimizer):
    with sharded_sf.averaged(optimizer):
        loss_of(model).backward()


def past_the_forward_pass(model, optimizer):
    model.state_dict()
    model.head.weight.square().sum().backward()
    loss_of(model).backward()


def by_hand(model, optimizer):
    model.state_dict()
    model.head.weight.grad = model.head.weight.detach().clone()


def look_before_backward(model, optimizer):
    loss_of(model)
    model.state_dict()
    model.scale.backward()


@pytest.mark.parametrize("take", [inside_averaged, past_the_forward_pass, by_hand, look_before_backward])
@pytest.mark.parametrize("drop", [lambda model, _: model.zero_grad(), lambda _, optimizer: optimizer.zero_grad(False)])
def test_a_gradient_taken_at_x_is_refused_until_it_is_dropped(take, drop):
    model, optimizer = trained()
    take(model, optimizer)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="taken while the weights showed x"):
            optimizer.step()
    drop(model, optimizer)
    train(model, optimizer)
    assert_identical(snapshot(optimizer), snapshot(trained(steps=5)[1]))


@each_storage
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_holds_x_and_nothing_of_ours(storage, duplicate):
    model, optimizer = trained(storage)
    twin = duplicate(model.eval())
    assert shown(twin) == "x"
    assert b"sharded_sf" not in pickle.dumps(twin)
    loss_of(twin)
    assert shown(model) == shown(twin) == "x"
    train(model, optimizer)
    assert shown(twin) == "x"


def test_a_parametrized_model_can_be_copied():
    model = Net()
    nn.utils.parametrizations.weight_norm(model.head)
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), **OPTIONS)
    train(model, optimizer, 3)
    twin = copy.deepcopy(model)
    train(model, optimizer)
    y = weights(model)
    validate(twin), twin.state_dict()
    assert_identical(weights(model), y)


@each_storage
@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_of_the_whole_run_goes_on_alike(storage, order):
    run = trained(storage)
    twin = through_a_file(run[::order])[::order]
    for pair in run, twin:
        train(*pair, 2)
    assert_identical(twin[0].state_dict(), run[0].state_dict())
    assert shown(twin[0], 6) == "x"


def test_a_load_that_misses_weights_under_other_names_is_refused():
    model, _ = trained()
    renamed = {name.replace("head", "output"): value for name, value in Net(1).state_dict().items()}
    with pytest.raises(RuntimeError, match=r"loaded only in part.*lacks head\.weight, and has output\.weight"):
        model.load_state_dict(renamed, strict=False)


def test_parts_that_are_called_one_by_one():
    """As under Lightning: the root is never called, and has a weight of its own."""
    for attach in False, True:
        model = Net()
        optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), **OPTIONS)
        if attach:
            sharded_sf.attach(model, optimizer)
        for step in range(4):
            (model.forward(INPUTS) - INPUTS[:, :1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step:
                saved = copy.deepcopy(model.state_dict())
        assert shown(saved.values()) == "x"


def test_weights_in_no_module_are_mentioned_once(caplog):
    weight = nn.Parameter(torch.ones(3))
    optimizer = sharded_sf.RefinedSFAdamW([weight])
    for _ in range(3):
        weight.sum().backward()
        optimizer.step()
    assert caplog.text.count("will not show x by themselves") == 1
    caplog.clear()
    trained()
    assert not caplog.text
