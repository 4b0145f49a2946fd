"""`resume_from` hands a run to another optimizer, or starts one from a checkpoint that came from elsewhere."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import sharded_sf
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.loop import train
from tests.pretrain.support import (
    assert_same_run,
    checkpoint,
    contents_of,
    metrics_of,
    mixture,
    take,
    tiny_config,
    train_under,
    weights_of,
)

pytestmark = pytest.mark.usefixtures("unplotted")


def loss_of(model, batch):
    tokens = torch.from_numpy(batch.tokens).long()
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize(
    ("first", "second"),
    [("AdamW", "RefinedSFAdamW"), ("RefinedSFAdamW", "AdamW"), ("AdamW", "RefinedSFMuon"), ("Muon", "RefinedSFMuon")],
)
def test_the_second_optimizer_goes_on_from_the_firsts_model_step_and_data(tmp_path, shards, first, second):
    train(tiny_config(tmp_path / "first", shards, steps=20, save_every=20, optimizer__name=first))
    handed_over = {"resume_from": checkpoint(tmp_path / "first", 20), "optimizer__name": second}
    train(tiny_config(tmp_path / "whole", shards, steps=26, **handed_over))

    records = metrics_of(tmp_path / "whole")
    assert [record["step"] for record in records] == list(range(21, 27))
    assert [record["lr"] for record in records[:3]] == pytest.approx([1.5e-3, 3e-3, 3e-3])  # a new warm-up
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first/model")
    assert records[0]["loss"] == pytest.approx(loss_of(model, take(mixture(shards), 21)[-1]).item(), rel=1e-6)
    assert max(record.get("val_loss", 0) for record in records) < metrics_of(tmp_path / "first")[-1]["val_loss"]

    for steps in 21, 26:  # stopped in the new warm-up, and requeued with the same flags
        train(tiny_config(tmp_path / "broken", shards, steps=steps, **handed_over))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_adamw_starts_from_x_with_the_second_moment_kept(tmp_path, shards):
    """A fresh AdamW moves every weight by the whole rate in its first step. One that knows v moves most by less."""
    train(tiny_config(tmp_path, shards, steps=20, save_every=20))
    before, saved = weights_of(tmp_path), contents_of(checkpoint(tmp_path, 20))
    options = {"optimizer__name": "AdamW", "optimizer__warmup_steps": 0, "optimizer__weight_decay": 0}
    train(tiny_config(tmp_path, shards, steps=21, resume_from=checkpoint(tmp_path, 20), **options))
    name = "model.layers.0.mlp.up_proj.weight"
    assert 0 < (weights_of(tmp_path)[name] - before[name]).abs().median() < 0.5 * 3e-3
    assert [record["step"] for record in metrics_of(tmp_path)] == list(range(1, 22))
    assert contents_of(checkpoint(tmp_path, 20)) == saved


@pytest.mark.parametrize("engine", ["fsdp2", "zero2", "zero3"])
def test_a_change_there_and_back_is_the_same_under_an_engine(ranks, engine, pretrained, shards, tmp_path):
    def configs(folder):
        for steps, name in (2, "AdamW"), (4, "RefinedSFAdamW"), (6, "AdamW"):
            start = {"resume_from": checkpoint(folder, steps - 2)} if steps > 2 else {}
            options = {"optimizer.name": name, "optimizer.kwargs.eps": 1e-3}  # with the usual ε, rounding decides signs
            yield tiny_config(folder, shards, steps=steps, **pretrained, **options, **start)

    for alone, sharded in zip(configs(tmp_path / "alone"), configs(tmp_path / "sharded"), strict=True):
        train(alone)
        assert ranks(2).run(train_under, engine, sharded) == [None] * 2
    torch.testing.assert_close(weights_of(tmp_path / "sharded"), weights_of(tmp_path / "alone"), rtol=1e-4, atol=1e-6)


def test_another_optimizer_without_resume_from_is_refused_with_the_way_to_do_it(tmp_path, shards):
    train(tiny_config(tmp_path, shards, steps=2))
    with pytest.raises(ConfigError, match="name the checkpoint with resume_from"):
        train(tiny_config(tmp_path, shards, optimizer__name="AdamW"))


@pytest.mark.parametrize("with_optimizer", [True, False], ids=["AdamW's state", "weights alone"])
def test_an_imported_checkpoint_starts_a_run(tmp_path, shards, pretrained, with_optimizer):
    model = AutoModelForCausalLM.from_pretrained(pretrained["model.name"], dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.01)
    batches = take(mixture(shards), 3)
    for batch in batches:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "theirs")
    if with_optimizer:
        torch.save(optimizer.state_dict(), tmp_path / "theirs/optimizer.pt")
    sharded_sf.import_checkpoint(tmp_path / "theirs", tmp_path / "imported")

    options = {"model.name": pretrained["model.name"], "resume_from": tmp_path / "imported"}
    train(tiny_config(tmp_path / "whole", shards, **options))
    first = metrics_of(tmp_path / "whole")[0]
    assert (first["step"], first["loss"]) == (1, pytest.approx(loss_of(model, batches[0]).item(), rel=1e-6))
    for steps in 3, 6:
        train(tiny_config(tmp_path / "broken", shards, steps=steps, **options))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_zero_refuses_an_optimizer_that_may_need_whole_tensors(ranks, shards, tmp_path):
    config = tiny_config(tmp_path, shards, optimizer__name="transformers.Adafactor")
    for error in ranks(2).run(train_under, "zero2", config):
        assert "flat partitions" in str(error)
