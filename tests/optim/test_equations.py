"""The step against the float64 equations, and against other packages."""

import random

import optimi
import pytest
import pytorch_optimizer
import schedulefree
import torch

import sharded_sf
from tests.optim.helpers import assert_identical, each_storage, give_gradients, make, snapshot, train, weights, x_of
from tests.reference import REFERENCES, ScheduleFree

exact_storages = pytest.mark.parametrize("storage", ["full", "lean"])


def follow(optimizer, steps, scheduler=None, skip=lambda step, index: False):
    """Train beside the reference. Returns the parameters with their references."""
    kind = REFERENCES[type(optimizer).__name__]
    pairs = [(param, group, kind(param)) for group in optimizer.param_groups for param in group["params"]]
    for step in range(steps):
        give_gradients([param for param, _, _ in pairs], step)
        for index, (param, group, reference) in enumerate(pairs):
            if skip(step, index):
                param.grad = None
            else:
                reference.step(param.grad, **group)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [(param, reference) for param, _, reference in pairs]


def assert_follows(optimizer, pairs, atol=1e-5):
    for (param, reference), x in zip(pairs, x_of(optimizer), strict=True):
        rtol = torch.finfo(param.dtype).eps if param.element_size() == 2 else 0
        torch.testing.assert_close(param.double(), reference.y, rtol=rtol, atol=atol)
        torch.testing.assert_close(x.double(), reference.x, rtol=rtol, atol=atol)


@exact_storages
@pytest.mark.parametrize("seed", range(8))
def test_random_groups_shapes_and_missing_gradients(storage, seed):
    rng = random.Random(seed)
    groups = [
        {
            "params": weights(*[[rng.randrange(9) for _ in range(rng.randrange(4))] for _ in range(3)], seed=seed),
            "lr": rng.choice([0.0, 1e-3, 2e-2]),
            "betas": (rng.choice([0.0, 0.5, 0.98]), rng.choice([0.0, 0.9, 0.999])),
            "weight_decay": rng.choice([0.0, 0.3]),
            "warmup_steps": rng.choice([0, 7]),
            "decoupling_c": rng.choice([None, 5.0, 200.0]),
            "r": rng.choice([0.0, 0.5]),
            "weight_lr_power": rng.choice([2.0, 1.0]),
            "inner_momentum": rng.choice([0.0, 0.8]),
        }
        for _ in range(3)
    ]
    optimizer = sharded_sf.RefinedSFAdamW(groups, storage=storage)
    assert_follows(optimizer, follow(optimizer, 20, skip=lambda step, index: rng.random() < 0.2))


@pytest.mark.parametrize(
    ("storage", "dtype", "atol"),
    [
        *((storage, torch.float64, 1e-13) for storage in ("full", "lean")),
        *((storage, torch.bfloat16, 1e-5) for storage in ("full", "lean")),
        ("full", torch.float16, 1e-5),
        ("compact", torch.float64, 2e-3),
    ],
)
def test_weight_types(storage, dtype, atol):
    _, optimizer = make(storage, dtype)
    assert_follows(optimizer, follow(optimizer, 20), atol)


def test_types_mixed_in_one_group():
    params = [*weights(dtype=torch.bfloat16), *weights(), *weights(dtype=torch.float64)]
    optimizer = sharded_sf.RefinedSFAdamW(params, storage="lean", decoupling_c=None)
    assert_follows(optimizer, follow(optimizer, 10))


@exact_storages
def test_layouts(storage):
    backing = torch.randn(6, 10)
    untouched = backing[:, 1::2].clone()
    tensors = [
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(4, 6).t(),
        backing[:, ::2],
        torch.randn(41)[1:],
    ]
    optimizer = sharded_sf.RefinedSFAdamW(map(torch.nn.Parameter, tensors), storage=storage, decoupling_c=None)
    assert_follows(optimizer, follow(optimizer, 10))
    assert_identical(backing[:, 1::2], untouched)


def test_a_gradient_that_changes_layout_in_place():
    (plain,), (turned,) = weights((6, 6)), weights((6, 6))
    optimizers = [sharded_sf.RefinedSFAdamW([param]) for param in (plain, turned)]
    buffer = torch.randn(6, 6)
    for gradient in buffer, buffer.t(), buffer:
        plain.grad, turned.grad = gradient.contiguous(), gradient
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(plain, turned)


@exact_storages
def test_one_cycle_changes_beta1(storage):
    _, optimizer = make(storage, decoupling_c=None)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=21)
    assert_follows(optimizer, follow(optimizer, 20, scheduler))


@each_storage
def test_steps_at_lr_zero_move_nothing_but_v_and_t(storage):
    params, optimizer = make(storage, lr=0.0)
    train(optimizer, 3)
    assert_identical(x_of(optimizer), weights())
    assert_identical(params, weights())
    assert optimizer.state[params[0]]["step"] == 3
    assert (optimizer.state[params[0]]["v"] > 0).all()


def test_warm_up():
    param = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = sharded_sf.RefinedSFAdamW([param], lr=1.0, warmup_steps=4, eps=1e-30)
    z = [0.0]
    for _ in range(5):
        param.grad = -torch.ones_like(param)
        optimizer.step()
        z.append(optimizer.state[param]["z"].item())
    assert torch.tensor(z).diff().tolist() == pytest.approx([0.25, 0.5, 0.75, 1, 1])


@each_storage
def test_bf16_weights_keep_steps_below_their_spacing(storage):
    param = torch.nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    optimizer = sharded_sf.RefinedSFAdamW([param], lr=1e-5, storage=storage)
    param.grad = torch.ones_like(param)
    for _ in range(2000):
        optimizer.step()
    z = optimizer.modes.storage.decode(optimizer.state_dict()["state"][0], 0.95)["z"]
    assert 1 - z.mean().item() == pytest.approx(0.02, rel=0.01)


@exact_storages
def test_restart_average(storage):
    params, optimizer = make(storage, decoupling_c=None)
    pairs = follow(optimizer, 10)
    before = snapshot(optimizer)
    optimizer.restart_average()
    assert_identical(snapshot(optimizer), [entry | {"weight_sum": 0.0} for entry in before])
    give_gradients(params, 10)
    for param, reference in pairs:
        reference.weight_sum = 0.0
        reference.step(param.grad, **optimizer.param_groups[0])
    optimizer.step()
    assert optimizer.averaging_weight == 1
    assert_follows(optimizer, pairs)


def test_a_group_added_later_has_its_own_counters():
    _, optimizer = make()
    train(optimizer, 5)
    (late,) = weights((4,), seed=3)
    reference = ScheduleFree(late)
    with sharded_sf.averaged(optimizer):
        optimizer.add_param_group({"params": [late], "warmup_steps": 3})
    train(optimizer, 6, lambda: reference.step(late.grad, **optimizer.param_groups[1]))
    torch.testing.assert_close(x_of(optimizer)[-1].double(), reference.x, rtol=0, atol=1e-6)


SHARED = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1, "warmup_steps": 4, "eps": 1e-8}


@pytest.mark.parametrize(
    ("peer", "options"),
    [
        (schedulefree.AdamWScheduleFree, {}),
        (schedulefree.AdamWScheduleFree, {"r": 1.5, "weight_lr_power": 1.0}),
        (pytorch_optimizer.ScheduleFreeAdamW, {"decoupling_c": 40}),
    ],
)
@exact_storages
def test_matches_other_packages(storage, peer, options):
    ours, optimizer = make(storage, **{"decoupling_c": None, **SHARED, **options})
    theirs = weights()
    other = peer(theirs, **SHARED, **options)
    other.train()
    for one in optimizer, other:
        train(one, 30)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    for one in optimizer, other:
        one.eval()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_stable_adamw_matches_optimi():
    ours, theirs = weights(), weights()
    optimizers = [
        sharded_sf.StableAdamW(ours, lr=0.01, weight_decay=0.1),
        optimi.StableAdamW(theirs, lr=0.01, weight_decay=0.1),
    ]
    for step in range(30):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            give_gradients(params, step)
            params[0].grad *= 20 if step % 9 == 8 else 1  # a spike, for the rate to be cut
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["Sophia", "SophiaGPlus"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sophia(kind, dtype):
    (param,) = weights((200,), dtype=dtype)
    optimizer = getattr(sharded_sf, kind)([param], lr=0.01, weight_decay=0.1, tokens_per_step=100)
    reference, group = REFERENCES[kind](param), optimizer.param_groups[0]
    for step in range(25):
        give_gradients([param], step)
        optimizer.step()
        reference.step(param.grad, **group)
        if step % 10 == 0:
            give_gradients([param], 100 + step)
            optimizer.update_hessian()
            reference.estimate(param.grad, **group)
    assert_follows(optimizer, [(param, reference)])
    assert 0.1 < reference.clipped.float().mean() < 0.9
    assert_identical(optimizer.clipped(param, group), reference.clipped)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(
            (kind, {"storage": storage})
            for kind in ("RefinedSFAdamW", "RefinedSFMuon")
            for storage in ("full", "compact")
        ),
        *((kind, {}) for kind in ("Muon", "StableAdamW")),
    ],
    ids=str,
)
def test_no_tiny_gradient_throws_a_weight_far(kind, options):
    """Squares vanish long before the gradients do, so nothing may be divided by them alone."""
    weights = [torch.nn.Parameter(torch.zeros(8, 16)) for _ in range(47)]
    optimizer = getattr(sharded_sf, kind)(weights, lr=0.01, **options)
    for step in range(3):
        for digits, weight in enumerate(weights):
            weight.grad = torch.randn(8, 16, generator=torch.Generator().manual_seed(step)) * 10.0**-digits
        optimizer.step()
    assert torch.stack(weights).abs().max() < 0.1
