import copy

import pytest
import torch
from torch import nn

import sharded_sf
from tests.format.samples import assert_same_bits

BATCHES = list(torch.randn(3, 16, 5, generator=torch.Generator().manual_seed(0)) + 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.norm, self.head = (
            nn.Linear(5, 4),
            nn.Dropout(),
            nn.BatchNorm1d(4),
            nn.Linear(4, 1),
        )
        self.unused = nn.BatchNorm1d(2)
        self.unused.running_mean += 7

    def forward(self, inputs):
        return self.head(self.norm(self.dropout(self.linear(inputs))))


def trained(storage="full", between=lambda model, optimizer: None):
    torch.manual_seed(0)
    model = Net()
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), lr=0.1, decoupling_c=10.0, storage=storage)
    for inputs in BATCHES * 2:
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        between(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize(
    ("batches", "forward"),
    [
        (BATCHES, None),
        ([(inputs, "label") for inputs in BATCHES], None),
        ([{"inputs": inputs} for inputs in BATCHES], None),
        (range(3), "by index"),
    ],
)
def test_the_statistics_are_those_of_x(batches, forward):
    model, optimizer = trained()
    with sharded_sf.averaged(optimizer):
        at_x = copy.deepcopy(model)
    features = torch.stack([at_x.linear(inputs) for inputs in BATCHES]).detach()
    with sharded_sf.averaged_batch_norm(model, optimizer, batches, forward and (lambda index: model(BATCHES[index]))):
        assert not any(module.training for module in model.modules())
        assert torch.equal(model.linear.weight, at_x.linear.weight)
        torch.testing.assert_close(model.norm.running_mean, features.mean((0, 1)))
        torch.testing.assert_close(model.norm.running_var, features.var(1).mean(0))
        assert model.unused.running_mean.tolist() == [7, 7]


@pytest.mark.parametrize("storage", ["full", "lean", "compact"])
def test_training_goes_on_as_if_nothing_had_happened(storage):
    def evaluate(model, optimizer):
        loader = torch.utils.data.DataLoader(torch.cat(BATCHES), batch_size=8, shuffle=True)  # draws random numbers
        with sharded_sf.averaged_batch_norm(model, optimizer, loader):
            model(BATCHES[0])
        with pytest.raises(ValueError, match="no batch reached"), sharded_sf.averaged_batch_norm(model, optimizer, []):
            pass

    assert_same_bits(trained(storage, evaluate)[0].state_dict(), trained(storage)[0].state_dict())


def test_a_frozen_layer_keeps_its_statistics():
    model = nn.Sequential(nn.BatchNorm1d(5).eval(), nn.Linear(5, 4), nn.BatchNorm1d(4))
    optimizer, frozen = sharded_sf.RefinedSFAdamW(model.parameters()), copy.deepcopy(model[0])
    with sharded_sf.averaged_batch_norm(model, optimizer, BATCHES):
        assert_same_bits(model[0].state_dict(), frozen.state_dict())
        torch.testing.assert_close(model[2].running_mean, model[1](frozen(torch.cat(BATCHES))).mean(0))
    assert [layer.training for layer in model] == [False, True, True]


def test_a_model_in_eval_mode_is_recomputed_even_inside_a_wrapper():
    model, optimizer = trained()
    with sharded_sf.averaged_batch_norm(nn.Sequential(model.eval()), optimizer, BATCHES):
        torch.testing.assert_close(model.norm.running_mean, model.linear(torch.cat(BATCHES)).mean(0))
