"""torch.distributed.checkpoint's options, and torchtitan's container, with only the constructor swapped."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

import sharded_sf
from tests.format.samples import assert_same_bits
from tests.optim.helpers import each_storage
from tests.stacks.language import OPTIONS, assert_is_x, batch, reference, saved_weights, tiny_model

WHOLE = StateDictOptions(full_state_dict=True)
DCP_OPTIONS = {
    "default": {},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
    "flattened": {"flatten_optimizer_state_dict": True},
}


def sharded_model(seed, dtype=torch.float32):
    model = tiny_model(seed).to(dtype)
    for module in [*model.model.layers, model]:
        fully_shard(module)
    return model


def train(model, optimizer, steps):
    for step in steps:
        tokens = batch(step).chunk(2)[dist.get_rank()]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: tensor.clone() for name, tensor in get_model_state_dict(model, options=WHOLE).items()}


def resumes(folder, name, storage, dtype, freeze=False, kind=sharded_sf.RefinedSFAdamW):
    def start(seed):
        model = sharded_model(seed, dtype)
        return model, kind(model.parameters(), 0.01, storage=storage, **OPTIONS)

    options, unbroken, resumed = StateDictOptions(**DCP_OPTIONS[name]), start(0), start(1)
    train(*unbroken, (1, 2, 3))
    unbroken[1].train()
    for model, _ in (unbroken, resumed) if freeze else ():
        model.model.norm.weight.requires_grad_(False)
    state = dict(zip(("model", "optimizer"), get_state_dict(*unbroken, options=options), strict=True))
    if not options.full_state_dict:
        dcp.save(state, checkpoint_id=folder)
        state = dict(zip(state, get_state_dict(*resumed, options=options), strict=True))
        dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(*resumed, state["optimizer"], options=options)
    set_model_state_dict(resumed[0], state["model"], options=options)
    steps = () if freeze else (4, 5)
    assert_same_bits(final := train(*resumed, steps), train(*unbroken, steps))
    if freeze:
        assert torch.equal(train(*resumed, (4,))["model.norm.weight"], final["model.norm.weight"])
    return final


@each_storage
@pytest.mark.parametrize("name", DCP_OPTIONS)
def test_each_option_resumes_a_fresh_optimizer(ranks, tmp_path, name, storage):
    final = ranks(2).run(resumes, tmp_path / "a", name, storage, torch.float32)[0]
    assert_is_x(final, reference((0.01,) * 5, clip=0)[5], storage)
    ranks(2).run(resumes, tmp_path / "b", name, storage, torch.bfloat16)


@each_storage
@pytest.mark.parametrize("name", ["default", "flattened"])
def test_a_weight_frozen_in_mid_run_keeps_its_x(ranks, tmp_path, name, storage):
    final = ranks(2).run(resumes, tmp_path, name, storage, torch.float32, freeze=True)[0]
    assert_is_x(final, reference((0.01,) * 3, clip=0)[3], storage)


def loads_the_best_model(storage):
    model, options = sharded_model(0), StateDictOptions(**DCP_OPTIONS["broadcast"])
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), 0.01, storage=storage, **OPTIONS)
    best = train(model, optimizer, (1, 2, 3))
    train(model, optimizer, (4, 5))
    optimizer.train()
    set_model_state_dict(model, dict(best) if dist.get_rank() == 0 else {}, options=options)
    assert_same_bits(train(model, optimizer, ()), best)


@each_storage
def test_weights_broadcast_into_a_training_model_become_x(ranks, storage):
    ranks(2).run(loads_the_best_model, storage)


def with_torchtitan(folder, storage):
    from torchtitan.components.optim import BaseOptimizer, OptimizersContainer

    class Ours(sharded_sf.RefinedSFAdamW, BaseOptimizer):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(BaseOptimizer.Config):
            pass

        def __init__(self, config, *, params):
            super().__init__(params, 0.01, storage=storage, **OPTIONS)

    def start(seed):
        model, patterns = sharded_model(seed), [Ours.Config(pattern="norm"), Ours.Config(pattern=".")]
        return model, OptimizersContainer.Config(optimizers=patterns).build(model_parts=[model])

    unbroken, through_dcp, through_ours = start(0), start(1), start(2)
    train(*unbroken, (1, 2, 3))
    with sharded_sf.unaveraged(unbroken[1]):
        sharded_sf.save_checkpoint(folder / "ours", *unbroken)
        dcp.save({"optimizer": unbroken[1], "model": get_model_state_dict(unbroken[0])}, checkpoint_id=folder / "dcp")
    state = {"optimizer": through_dcp[1], "model": get_model_state_dict(through_dcp[0])}
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_model_state_dict(through_dcp[0], state["model"])
    sharded_sf.load_checkpoint(folder / "ours", *through_ours)
    finals = [train(*run, (4, 5)) for run in (unbroken, through_dcp, through_ours)]
    for final in finals:
        assert_same_bits(final, train(*start(0), range(1, 6)))
    return finals[0]


@each_storage
def test_torchtitans_container(ranks, tmp_path, storage):
    points = reference((0.01,) * 5, clip=0)
    assert_is_x(ranks(2).run(with_torchtitan, tmp_path, storage)[0], points[5], storage)
    sharded_sf.export_model(tmp_path / "ours", tmp_path / "model")
    assert_is_x(saved_weights(tmp_path / "model"), points[3], storage)
