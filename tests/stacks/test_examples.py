"""Runs the scripts in examples/, and checks the manual against them."""

import inspect
import math
import re
import runpy
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sharded_sf
from tests.stacks.language import accelerate_state
from tests.stacks.trainers import ROOT

EXAMPLES = ROOT / "examples"


def run(name, *arguments):
    with mock.patch.multiple(sys, argv=[name, *map(str, arguments)], path=[str(EXAMPLES), *sys.path]):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def assert_has_learnt(folder):
    common = runpy.run_path(str(EXAMPLES / "common.py"))
    model = common["small_llama"]()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    with torch.no_grad():
        assert model(**next(iter(common["batches"]()))).loss < math.log(256) - 1


def test_the_first_script_resumes_and_exports_the_model_that_it_validated(tmp_path, capsys):
    for _ in range(2):
        run("plain_loop", tmp_path)
    losses = dict(re.findall(r"step (\d+): validation loss (\S+)", capsys.readouterr().out))
    assert list(losses) == ["25", "50", "75", "100"] and float(losses["100"]) < float(losses["50"])
    rows = torch.stack([row["labels"] for row in runpy.run_path(str(EXAMPLES / "common.py"))["sequences"]()[:64]])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported(rows, labels=rows).loss.item() == pytest.approx(float(losses["100"]), abs=1e-3)


def test_the_manual_shows_that_script_whole():
    script = (EXAMPLES / "plain_loop.py").read_text().split('"""\n\n', 1)[1]
    assert f"```python\n{script}```" in (ROOT / "docs/getting-started.md").read_text()


@pytest.mark.parametrize("name", ["with_accelerate", "with_trainer", "with_lightning"])
def test_an_example_for_one_process(name, tmp_path):
    with accelerate_state("alone"):
        run(name, tmp_path)
    assert_has_learnt(tmp_path)


@pytest.mark.parametrize("name", ["with_deepspeed", "with_fsdp2"])
def test_an_example_for_several_ranks(ranks, name, tmp_path):
    ranks(2).run(run, name, tmp_path / "model")
    assert_has_learnt(tmp_path / "model")


def test_the_picture_can_be_drawn(tmp_path):
    run("three_points", tmp_path / "points.png")
    assert (tmp_path / "points.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", sharded_sf.__all__)
def test_a_public_name_is_in_the_reference_and_documents_its_arguments(name):
    assert f"`{name}" in (ROOT / "docs/reference.md").read_text()
    value = getattr(sharded_sf, name)
    if name != "CheckpointError":
        documented = re.findall(r"\w+", inspect.getdoc(value).partition("Args:")[2])
        assert set(inspect.signature(value).parameters) <= set(documented)
