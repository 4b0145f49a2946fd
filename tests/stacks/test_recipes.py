"""Runs the code blocks of docs/recipes.md, and checks what they evaluate and save."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import sharded_sf
from tests.format.samples import assert_same_bits
from tests.stacks import test_batch_norm
from tests.stacks.language import (
    accelerate_state,
    assert_is_x,
    batch,
    distance,
    loss_at,
    reference,
    saved_weights,
    sequences,
    tiny_model,
)
from tests.stacks.trainers import ROOT, VALIDATION, arguments

PAGE = (ROOT / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]+)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
STEPS = 20  # with the default C, x is z for the first 5 steps, or the first 13 of a warm-up


def follow(title, route, folder):
    """The loss that the recipe saw when it validated, and the loss at y."""
    tokens, seen = torch.stack([row["input_ids"] for row in VALIDATION]), []

    @torch.no_grad()
    def validate(model):
        model.eval()
        seen.append(model(tokens, labels=tokens).loss.item())
        model.train()

    with accelerate_state(route), contextlib.chdir(ROOT):
        names = {"model": tiny_model(), "folder": folder, "validate": validate}
        names["batches"] = [{"input_ids": batch(step), "labels": batch(step)} for step in range(1, STEPS + 1)]
        if "Trainer" in title:
            names |= {"args": arguments(folder, max_steps=STEPS), "train_dataset": sequences(80), "eval_dataset": None}
        if title == "Accelerate":
            names["accelerator"] = Accelerator(cpu=True)
        exec(RECIPES[title], names)
        if "Trainer" in title:
            validate(names["model"])
            names["optimizer"] = names["trainer"].optimizer
        with sharded_sf.unaveraged(names["optimizer"]):
            validate(names.get("engine", names["model"]))
    dist.barrier()
    return seen


def from_dcp(folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    return torch.load(folder / "whole.pt")["model"]


LANGUAGE_RECIPES = {
    "Hugging Face Trainer": ("ddp", saved_weights),
    "Accelerate": ("ddp", saved_weights),
    "FSDP and torch.distributed.checkpoint": ("ddp", from_dcp),
}
DEEPSPEED = "A DeepSpeed config that names the optimizer"


def test_every_recipe_is_run():
    assert set(RECIPES) == {*LANGUAGE_RECIPES, DEEPSPEED, "BatchNorm"}
    assert PAGE.count("```python") == len(RECIPES)


@pytest.mark.parametrize("title", LANGUAGE_RECIPES)
def test_the_saved_model_is_the_one_that_was_validated(ranks, tmp_path, title):
    route, read = LANGUAGE_RECIPES[title]
    at_x, at_y = ranks(2).run(follow, title, route, tmp_path)[0]
    weights = read(tmp_path)
    weights.setdefault("model.embed_tokens.weight", weights.get("lm_head.weight"))
    assert loss_at(weights, VALIDATION) == pytest.approx(at_x, abs=2e-6)
    assert abs(at_x - at_y) > 1e-5


def test_deepspeed(ranks, tmp_path):
    """In bf16, and so early in the warm-up, the loss cannot tell x from y. The saved state can."""
    ranks(2).run(follow, DEEPSPEED, "zero3", tmp_path)
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    masters = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "state")
    assert_same_bits(torch.load(tmp_path / "pytorch_model.bin"), {name: m.bfloat16() for name, m in masters.items()})
    assert distance(masters, tiny_model().bfloat16().state_dict()) > 1e-4
    for file in (tmp_path / "state").glob("*/*_optim_states.pt"):
        saved = torch.load(file, weights_only=False)["optimizer_state_dict"]
        state = saved["optimizer_state_dict"]["state"][0]
        assert state["step"] == STEPS and torch.equal(saved["fp32_flat_groups"][0], state["x"])
        assert not torch.equal(state["x"], state["z"])


def follow_the_readme(folder, optimizer):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert program.count("sharded_sf") == program.count("RefinedSFMuon") == 1
    tokens = torch.stack([row["input_ids"] for row in VALIDATION])
    names = {"torch": torch, "sharded_sf": sharded_sf, "model": tiny_model(), "folder": folder}
    names["batches"] = [{"input_ids": batch(step), "labels": batch(step)} for step in range(1, STEPS + 1)]
    names["validation_batch"] = {"input_ids": tokens, "labels": tokens}
    exec(program.replace("RefinedSFMuon", optimizer), names)
    return names


def test_the_readmes_one_changed_line(tmp_path):
    made, saved = follow_the_readme(tmp_path, "RefinedSFMuon"), saved_weights(tmp_path)
    states = {name: made["optimizer"].state[weight] for name, weight in made["model"].named_parameters()}
    assert all(saved[name].equal(state["x"]) for name, state in states.items() if state)
    assert not any(saved[name].equal(state["z"]) for name, state in states.items() if state)


def test_the_readmes_program_with_the_other_optimizer_follows_the_equations(tmp_path):
    made = follow_the_readme(tmp_path, "RefinedSFAdamW")
    points = reference((2e-3,) * STEPS, clip=0, betas=(0.95, 0.99), decoupling_c=100.0, eps=1e-8)[STEPS]
    assert_is_x(saved_weights(tmp_path), points)
    assert made["loss"].item() == pytest.approx(loss_at(points["x"], VALIDATION), abs=2e-6)


def test_the_saved_statistics_are_the_recomputed_ones(tmp_path):
    model, optimizer = test_batch_norm.trained()
    inputs, seen = test_batch_norm.BATCHES[0], []
    names = {"model": model, "optimizer": optimizer, "batches": test_batch_norm.BATCHES, "folder": tmp_path}
    exec(RECIPES["BatchNorm"], names | {"torch": torch, "validate": lambda model: seen.append(model(inputs))})
    shipped = test_batch_norm.Net().eval()
    shipped.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert torch.equal(shipped(inputs), seen[0])
    assert not torch.equal(shipped.norm.running_mean, model.norm.running_mean)
