"""A job that trained with AdamW, on its own or under Trainer or Accelerate, goes over to Schedule-Free."""

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.optim import lr_scheduler

from sharded_sf import CheckpointError, RefinedSFAdamW, import_checkpoint, load_checkpoint
from tests.format.samples import assert_same_bits


def tied_layers():
    """Of one shape, and not in the order of their names."""
    model = nn.Sequential()
    for name in "cab":
        model.add_module(name, nn.Linear(3, 3))
    model.b.weight = model.c.weight
    return model


def stepped(model, params, schedule=None):
    adamw = torch.optim.AdamW(params, lr=0.01)
    scheduler = schedule and schedule(adamw)
    for _ in range(4):
        model(torch.randn(2, 3)).sin().sum().backward()
        adamw.step()
        if scheduler:
            scheduler.step()
    return adamw


def assert_handed_over(model, adamw, new_model, ours):
    assert_same_bits(new_model.state_dict(), model.state_dict())
    for old, new in zip(model.parameters(), new_model.parameters(), strict=True):
        assert torch.equal(ours.state[new]["v"].view_as(old), adamw.state[old]["exp_avg_sq"])


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (lambda adamw: lr_scheduler.LinearLR(adamw, 1.0, 0.0, 4), 0.01),
        (lambda adamw: lr_scheduler.OneCycleLR(adamw, 0.02, total_steps=5), 0.02),
        (lambda adamw: adamw.param_groups[0].update(lr=0.0), 0.5),
    ],
)
def test_the_rate_is_the_undecayed_one(tmp_path, schedule, rate):
    model = tied_layers()
    adamw = stepped(model, model.parameters(), schedule)
    others = {"epoch": 2, "milestones": {"at": {3: 1}}, 7: 1}
    torch.save({"model": model.state_dict(), "optimizer": adamw.state_dict()} | others, tmp_path / "a.pt")
    import_checkpoint(tmp_path / "a.pt", tmp_path / "b")
    ours = RefinedSFAdamW(model.parameters(), lr=0.5)
    assert load_checkpoint(tmp_path / "b", model, ours) == {"epoch": 2}
    assert ours.param_groups[0]["lr"] == rate


def test_a_safetensors_model_is_paired_by_names_alone(tmp_path):
    model, source = tied_layers(), tmp_path / "state"
    source.mkdir()
    adamw = stepped(model, model.named_parameters())
    save_model(model, source / "model.safetensors")
    torch.save(state := adamw.state_dict(), source / "optimizer.bin")
    import_checkpoint(source, tmp_path / "recorded")
    names = state["param_groups"][0].pop("param_names")
    torch.save(state, source / "optimizer.bin")
    with pytest.raises(CheckpointError, match="--names"):
        import_checkpoint(source, tmp_path / "given")
    import_checkpoint(source, tmp_path / "given", names=names)
    for folder in ("recorded", "given"):
        ours = RefinedSFAdamW((new_model := tied_layers()).parameters())
        load_checkpoint(tmp_path / folder, new_model, ours)
        assert_handed_over(model, adamw, new_model, ours)
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"model\.safetensors: is damaged or cut short"):
        import_checkpoint(source, tmp_path / "cut", names=names)


def test_a_trainer_job_switches(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from sharded_sf.hf import ScheduleFreeCallback

    config = GPT2Config(vocab_size=17, n_positions=8, n_embd=8, n_layer=2, n_head=1, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(17, (8, 6))]
    args = TrainingArguments(tmp_path, max_steps=2, learning_rate=0.01, weight_decay=0.1, use_cpu=True, report_to=[])
    old = Trainer(GPT2LMHeadModel(config), args, train_dataset=data)
    old.train()
    source = tmp_path / "checkpoint-2"
    for split in (False, True):
        if split:
            (source / "model.safetensors").unlink()
            old.model.save_pretrained(source, max_shard_size=2000)
            assert (source / "model.safetensors.index.json").exists()
        model = GPT2LMHeadModel(config)
        groups = [{"params": group["params"]} for group in Trainer(model, args).create_optimizer().param_groups]
        name_of = {param: name for name, param in model.named_parameters()}
        names = [name_of[param] for group in groups for param in group["params"]]
        import_checkpoint(source, tmp_path / "imported", names=names, overwrite=True)
        load_checkpoint(tmp_path / "imported", model, ours := RefinedSFAdamW(groups))
        assert_handed_over(old.model, old.optimizer, model, ours)
    Trainer(model, args, train_dataset=data, optimizers=(ours, None), callbacks=[ScheduleFreeCallback()]).train()
    assert [(group["lr"], group["weight_decay"]) for group in ours.param_groups] == [(0.01, 0.1), (0.01, 0)]
    assert all(state["step"] == 4 for state in ours.state.values())
    assert not torch.equal(model.lm_head.weight, old.model.lm_head.weight)
