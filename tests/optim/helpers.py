import pytest
import torch

import sharded_sf

STORAGES = ("full", "lean", "compact")
each_storage = pytest.mark.parametrize("storage", STORAGES)


def weights(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes or [(5, 7), (3,)]]


def give_gradients(params, step):
    """They depend on the weights, so that a wrong weight spreads."""
    generator = torch.Generator().manual_seed(1000 + step)
    for param in params:
        noise = torch.randn(param.shape, generator=generator).to(param.device)
        param.grad = (param.detach() * 0.3 + noise).to(param.dtype)


def train(optimizer, steps, after_step=lambda: None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params, step)
        optimizer.step()
        after_step()


def make(storage="full", dtype=torch.float32, seed=0, **options):
    params = weights(dtype=dtype, seed=seed)
    defaults = {"lr": 0.01, "weight_decay": 0.1, "decoupling_c": 30.0, "storage": storage}
    return params, sharded_sf.RefinedSFAdamW(params, **defaults | options)


def snapshot(optimizer):
    """Every weight, slot and counter."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    entries = [{"weight": param.detach(), **optimizer.state.get(param, {})} for param in params]
    return [{name: v.cpu().clone() if torch.is_tensor(v) else v for name, v in entry.items()} for entry in entries]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def x_of(optimizer):
    with sharded_sf.averaged(optimizer):
        return [entry["weight"] for entry in snapshot(optimizer)]
