"""A small network trained with only its constructor swapped, beside the float64 equations."""

import copy
import functools

import torch
from torch import nn

import sharded_sf
from tests.reference import ScheduleFree

OPTIONS = {"lr": 0.05, "betas": (0.5, 0.99), "decoupling_c": 1.0, "eps": 1e-4}  # x lags far behind y
INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.ones(()))  # on the root, which a pickle takes before any child
        self.encoder, self.head = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.Linear(6, 1)

    def forward(self, inputs):
        return self.head(self.encoder(inputs)) * self.scale


def loss_of(model):
    inputs = INPUTS.to(next(model.parameters()).dtype)
    return (model(inputs) - inputs[:, :1]).square().mean()


def train(model, optimizer, steps=1):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(storage="full", steps=4, wrap=lambda model: model):
    model = wrap(Net())
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), storage=storage, **OPTIONS)
    train(model, optimizer, steps)
    return model, optimizer


@functools.cache
def reference(point, steps=4):
    model = Net().double()
    points = {name: ScheduleFree(weight) for name, weight in model.named_parameters()}
    for _ in range(steps):
        model.zero_grad()
        loss_of(model).backward()
        for name, weight in model.named_parameters():
            points[name].step(weight.grad, **OPTIONS)
            weight.data = points[name].y
    return [getattr(one, point).float() for one in points.values()]


def weights(model):
    """What the parameters hold, read in a way that no hook sees."""
    return copy.deepcopy([param.detach() for param in model.parameters()])


def shown(tensors, steps=4):
    """Which point some weights are."""
    tensors = weights(tensors) if isinstance(tensors, nn.Module) else list(tensors)
    close = {
        point: all(
            torch.allclose(a, b, rtol=0, atol=2e-3) for a, b in zip(tensors, reference(point, steps), strict=True)
        )
        for point in "xy"
    }
    return "".join(point for point in close if close[point])


def validate(model):
    model.eval()
    with torch.no_grad():
        loss = loss_of(model)
    model.train()
    return loss
