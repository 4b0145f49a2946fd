"""A new Schedule-Free method is a rule and a small class. This runs the one in docs/architecture.md."""

import re
from pathlib import Path

import pytest
import torch

import sharded_sf
from tests.checkpoint.runs import OPTIONS, train
from tests.checkpoint.test_resume import resumes_exactly
from tests.engines import Probe, Setup, slopes, start
from tests.optim.helpers import each_storage

_PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
exec(re.search(r"^## Adding a Schedule-Free method.*?```python\n(.*?)```", _PAGE, re.DOTALL | re.MULTILINE)[1])
RefinedSFSGD = globals()["RefinedSFSGD"]


@each_storage
def test_it_follows_its_equations(storage):
    run = train(start(Setup("none"), RefinedSFSGD, storage=storage, momentum=0.5, decoupling_c=None), 1, 6)
    z = x = Probe().first.weight.detach().double()
    m = 0
    for step in range(1, 7):
        m = 0.5 * m + 0.5 * slopes(step)["first.weight"].double()
        z = z - 0.01 * m
        x = x + (z - x) / step
    slack = 1e-4 if storage == "compact" else 1e-6
    torch.testing.assert_close(run.validate()["first.weight"].double(), x, rtol=0, atol=slack)


def resumes(folder, storage):
    resumes_exactly(folder, Setup("zero3", "bfloat16"), RefinedSFSGD, storage=storage, whole=True, **OPTIONS)


@each_storage
def test_it_resumes_under_an_engine(ranks, tmp_path, storage):
    ranks(2).run(resumes, tmp_path, storage)
    assert sharded_sf.inspect_checkpoint(tmp_path / "b")["version"] == 2


def test_saves_tell_methods_apart(tmp_path):
    runs = {kind: train(start(Setup("none"), kind), 1, 2) for kind in (RefinedSFSGD, sharded_sf.RefinedSFAdamW)}
    for (saved_kind, saved), (kind, run) in zip(runs.items(), reversed(runs.items()), strict=True):
        sharded_sf.save_checkpoint(tmp_path, saved.model, saved.optimizer)
        with pytest.raises(sharded_sf.CheckpointError, match=f"state of {saved_kind.__name__}, .* is {kind.__name__}"):
            sharded_sf.load_checkpoint(tmp_path, run.model, run.optimizer)
        with pytest.raises(ValueError, match=f"not the state of a {kind.__name__}"):
            run.optimizer.load_state_dict(saved.optimizer.state_dict())


def test_a_subclass_is_the_same_method(tmp_path):
    saved, run = train(start(Setup("none"), type("Mine", (sharded_sf.RefinedSFAdamW,), {})), 1, 2), start(Setup("none"))
    sharded_sf.save_checkpoint(tmp_path, saved.model, saved.optimizer)
    sharded_sf.load_checkpoint(tmp_path, run.model, run.optimizer)
    assert sharded_sf.inspect_checkpoint(tmp_path)["version"] == 1
    assert torch.equal(run.validate()["root"], saved.validate()["root"])
