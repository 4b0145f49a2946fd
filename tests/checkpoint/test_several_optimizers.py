"""A model whose weights are split between optimizers."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import sharded_sf
from tests.checkpoint.runs import on_one_rank
from tests.engines import Probe, slopes
from tests.format.samples import assert_same_bits

OURS = partial(sharded_sf.RefinedSFAdamW, lr=0.01, decoupling_c=None)
PAIRS = {
    "alike": (OURS, OURS),
    "two storages": (partial(OURS, storage="compact"), partial(OURS, storage="lean")),
    "with AdamW": (torch.optim.AdamW, partial(OURS, storage="lean")),
}


def start(pair, seed=0, shard=lambda model: model):
    model = shard(Probe(seed=seed))
    matrices = [param for name, param in model.named_parameters() if "weight" in name]
    rest = [param for name, param in model.named_parameters() if "weight" not in name]
    return model, [make(params) for make, params in zip(PAIRS[pair], (matrices, rest), strict=True)]


def train(model, optimizers, steps):
    """Returns x."""
    for step in steps:
        model(slopes(step)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        model.eval()(slopes(0))
    x = model.seen
    with sharded_sf.unaveraged(optimizers), torch.no_grad():
        model(slopes(0))
    for optimizer in optimizers:
        getattr(optimizer, "train", lambda: None)()
    return x


def resumes(folder, pair):
    unbroken, resumed = start(pair, shard=fully_shard), start(pair, 1, fully_shard)
    x = train(*unbroken, (1, 2, 3))
    sharded_sf.save_checkpoint(folder / "sharded", *unbroken)
    on_one_rank(sharded_sf.consolidate_checkpoint, folder / "sharded", folder / "whole")
    sharded_sf.load_checkpoint(folder / "whole", resumed[0], resumed[1][::-1])
    assert_same_bits(train(*resumed, (4, 5)), train(*unbroken, (4, 5)))
    return x


@pytest.mark.parametrize("pair", PAIRS)
def test_a_list_saves_and_resumes_all_of_them(ranks, tmp_path, pair):
    x = ranks(2).run(resumes, tmp_path, pair)[0]
    sharded_sf.export_model(tmp_path / "sharded", tmp_path / "model")
    exported = load_file(tmp_path / "model/model.safetensors")
    assert_same_bits({name: exported[name] for name in x if name in exported}, {n: x[n] for n in x if n in exported})
    assert len(x.keys() - exported.keys()) <= 1  # one name of the tie
    assert sharded_sf.verify_checkpoint(tmp_path / "whole").version == (1 if pair == "alike" else 2)


@pytest.mark.parametrize("follow", [True, False])
def test_saving_with_one_of_them_never_mixes_x_and_y(tmp_path, follow):
    model, optimizers = start("alike")
    x = train(model, optimizers, (1, 2, 3))
    sharded_sf.attach(model, optimizers[1], follow=follow)
    sharded_sf.save_checkpoint(tmp_path / "run", model, optimizers[0])
    sharded_sf.export_model(tmp_path / "run", tmp_path / "model")
    exported = load_file(tmp_path / "model/model.safetensors")
    assert torch.equal(exported["root"], x["root"]) and torch.equal(exported["first.weight"], x["first.weight"])


def test_what_a_checkpoint_cannot_hold_is_refused(tmp_path):
    model, optimizers = start("with AdamW")
    with pytest.raises(sharded_sf.CheckpointError, match="two of the optimizers train"):
        sharded_sf.save_checkpoint(tmp_path, model, [*optimizers, torch.optim.SGD(model.parameters())])
    sharded_sf.save_checkpoint(tmp_path, model, optimizers)
    with pytest.raises(sharded_sf.CheckpointError, match="state of AdamW, but the optimizer is RefinedSFAdamW"):
        sharded_sf.load_checkpoint(tmp_path, *start("alike"))

    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.state[model.root] = inner, {"slow": model.root.clone()}

    with pytest.raises(sharded_sf.CheckpointError, match="Lookahead has state of its own"):
        sharded_sf.save_checkpoint(tmp_path, model, Lookahead(optimizers[1]))
