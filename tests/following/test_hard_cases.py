"""Weights that are used, written or read past the forward hooks: each gets x, or an error that names the fix."""

import copy
import importlib
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint

import sharded_sf
from tests.following.support import INPUTS, OPTIONS, Net, loss_of, shown, train, trained, validate, weights
from tests.optim.helpers import assert_identical, each_storage, snapshot


class Uncalled(Net):
    """As a LightningModule: it is never called, and may use its own weight before any of its parts."""

    early = False

    def __call__(self, inputs):
        if self.early:
            return self.head(self.encoder(inputs * self.scale))
        return self.forward(inputs)


def uncalled(storage, early=False, attach=False):
    model = Uncalled()
    model.early, optimizer = early, sharded_sf.RefinedSFAdamW(model.parameters(), storage=storage, **OPTIONS)
    if attach:
        sharded_sf.attach(model, optimizer)
    train(model, optimizer, 4)
    return model, optimizer


@each_storage
@pytest.mark.parametrize("attach", [False, True])
def test_the_own_weight_of_a_root_that_is_never_called(storage, attach):
    for duplicate in copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)):
        twin = duplicate((run := uncalled(storage, attach=attach))[0])
        assert shown(twin) == "x" and not vars(twin.scale) and run[1].hooks.are_on
    model, optimizer = uncalled(storage, attach=attach)
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer, 2)
    twin = pickle.loads(pickle.dumps(model))
    train(model, optimizer)
    assert shown(twin, 6) == "x"
    model.load_state_dict(best)
    assert_identical(model.state_dict(), best)


@pytest.mark.parametrize("attach", [False, True])
def test_such_a_weight_that_is_used_before_any_part(attach):
    (model, optimizer), (twin, undisturbed) = (uncalled("full", True, attach) for _ in range(2))
    with sharded_sf.averaged(undisturbed):
        expected = validate(twin)
    assert validate(model) == expected
    optimizer.step(lambda: loss_of(model).backward())  # as Lightning steps
    train(twin, undisturbed)
    assert_identical(snapshot(optimizer), snapshot(undisturbed))
    validate(model)
    with pytest.raises(RuntimeError, match=r"never called.*optimizer\.train\(\)"):
        loss_of(model)


def test_a_module_that_is_first_called_at_a_later_step():
    first, late = Net(), Net()
    optimizer = sharded_sf.RefinedSFAdamW([*first.parameters(), *late.parameters()], **OPTIONS)
    train(first, optimizer, 3)
    train(late, optimizer, 4)
    assert shown(late.state_dict().values()) == "x"
    for model in late, first:
        validate(model)
        train(model, optimizer)
    assert shown(first.state_dict().values()) == "x"


@each_storage
def test_an_ema_that_is_swapped_in(storage):
    model, optimizer = trained(storage)

    def swap(values):
        before = weights(model)
        for param, value in zip(model.parameters(), values, strict=True):
            param.data.copy_(value)
        return before

    y = swap(weights(Net()))
    for look in validate, Net.state_dict:
        with pytest.raises(RuntimeError, match=r"overwritten since the last step.*follow=False"):
            look(model)
    swap(y)
    model.head.weight.data.clamp_(-1, 1)  # an edit of a few elements is no swap
    assert shown(model.state_dict().values()) == "x"

    optimizer.train()
    swap(weights(Net()))
    sharded_sf.RefinedSFAdamW(model.parameters())
    assert_identical(weights(model), weights(Net()))


def test_reentrant_checkpointing_of_the_whole_model():
    runs = trained(), trained()
    runs[0][0].state_dict()
    for model, optimizer in runs:
        checkpoint(model, INPUTS.clone().requires_grad_(), use_reentrant=True).square().mean().backward()
        optimizer.step()
    assert_identical(snapshot(runs[0][1]), snapshot(runs[1][1]))


def with_adapter(model):
    return get_peft_model(model, LoraConfig(target_modules=["head"], r=1, init_lora_weights=False))


@pytest.mark.parametrize("kind", [sharded_sf.RefinedSFAdamW, torch.optim.SGD])
def test_an_adapter_trains_on_the_x_of_its_base(kind):
    base, _kept = trained()
    own = list(base.parameters())
    model = with_adapter(base)
    train(model, kind([param for param in model.parameters() if param.requires_grad], lr=0.1), 2)
    loss_of(model)
    assert shown(own) == "x"


def merged_by(model, method):
    return result if (result := getattr(model, method)()) is not None else model


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_an_adapter_that_was_merged_at_y_is_refused(merge):
    def adapted():
        model = with_adapter(Net())
        optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), **OPTIONS)
        train(model, optimizer, 4)
        return model, optimizer

    model, _optimizer = adapted()
    merged = merged_by(model, merge)
    for look in validate, type(merged).state_dict:
        with pytest.raises(RuntimeError, match=r"optimizer\.eval\(\) before merge"):
            look(merged)
    model, optimizer = adapted()
    expected = validate(model)
    optimizer.eval()
    assert validate(merged_by(model, merge)).item() == pytest.approx(expected.item(), abs=1e-6)


SHIP = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, INPUTS),
    "export": lambda model: torch.export.export(model, (INPUTS,)).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", SHIP)
def test_a_traced_model_is_x_or_refused(how):
    model, optimizer = trained()
    expected = validate(trained()[0])
    if how != "script":
        with pytest.raises(RuntimeError, match=r"call optimizer\.eval\(\) first"):
            SHIP[how](model.eval())
        optimizer.eval()
    assert loss_of(SHIP[how](model)) == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_with_a_scripted_part():
    model, _ = trained(wrap=lambda model: setattr(model, "head", torch.jit.script(model.head)) or model)
    assert shown(model.state_dict().values()) == "x"


@each_storage
def test_dcp_loads_straight_into_a_live_optimizer(tmp_path, storage):
    model, optimizer = trained(storage)
    state = {"model": model, "optimizer": optimizer}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    train(model, optimizer, 3)
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    train(model, optimizer)
    assert_identical(snapshot(optimizer), snapshot(trained(storage, 5)[1]))


def test_a_compiled_function_that_calls_only_a_part():
    torch.compiler.reset()
    model, _ = trained()
    with torch.no_grad():
        torch.compile(lambda inputs: model.encoder(inputs) + 1, backend="eager")(model.eval() and INPUTS)
    assert shown(model) == "x"


@pytest.mark.parametrize(("how", "count"), [("in place", 1), ("wrapped", 1), ("forward", 2)])
def test_blocks_share_one_graph_where_deepspeed_could_yet_wrap_the_model(how, count):
    importlib.import_module("deepspeed")
    torch.compiler.reset()
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def forward(self, values):
            return self.layer(values).tanh()

    blocks = [Block() for _ in range(5)]
    for number, block in enumerate(blocks):
        if how == "in place":
            block.compile(backend=record)
        elif how == "wrapped":
            blocks[number] = torch.compile(block, backend=record)
        else:
            block.forward = torch.compile(block.forward, backend=record)
    model = torch.nn.Sequential(*blocks)
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters())
    for _ in range(3):
        model(torch.ones(3, requires_grad=True)).sum().backward()
        optimizer.step()
    assert len(graphs) == count
