"""A checkpoint is the whole model, under the model's own names; and version 1 stays readable."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import sharded_sf
from sharded_sf import CheckpointError, RefinedSFAdamW, load_checkpoint, load_weights, save_checkpoint
from tests.format.samples import assert_same_bits, read_plainly

STORED = Path(__file__).parent / "version1"


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def test_exports_and_consolidated_folders_load_with_from_pretrained(tmp_path):
    model, tokens = llama(0), torch.arange(24).view(2, 12)
    model.generation_config.max_new_tokens = 7
    optimizer = RefinedSFAdamW(model.parameters(), lr=0.05, decoupling_c=None)
    for _ in range(4):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    save_checkpoint(tmp_path / "saved", model, optimizer)
    sharded_sf.consolidate_checkpoint(tmp_path / "saved", tmp_path / "whole", max_shard_size="3kB")
    sharded_sf.export_model(tmp_path / "whole", tmp_path / "x")
    sharded_sf.export_model(tmp_path / "saved", tmp_path / "half", dtype="bfloat16")
    optimizer.eval()
    for name, dtype in ("whole", torch.float32), ("x", torch.float32), ("half", torch.bfloat16):
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert_same_bits(loaded.state_dict(), {key: value.to(dtype) for key, value in model.state_dict().items()})
        assert (loaded.config.architectures, loaded.generation_config.max_new_tokens) == (["LlamaForCausalLM"], 7)


def test_load_weights_takes_ordinary_models(tmp_path):
    origin = llama(0)
    origin.save_pretrained(tmp_path, max_shard_size="3kB")
    for source in (tmp_path, origin.state_dict()):
        model = llama(1)
        load_weights(source, model, RefinedSFAdamW(model.parameters()))
        assert_same_bits(model.state_dict(), origin.state_dict())
    untied = origin.state_dict() | {"lm_head.weight": torch.zeros(31, 16)}
    with pytest.raises(CheckpointError, match=r"lm_head\.weight are tied in the model, but were saved unequal"):
        load_weights(untied, model, RefinedSFAdamW(model.parameters()))
    with pytest.raises(CheckpointError, match="nowhere"):
        load_weights(tmp_path / "nowhere", model, RefinedSFAdamW(model.parameters()))


def test_wrappers_memory_formats_and_buffers(tmp_path):
    def network():
        return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ModuleDict({"module": nn.Linear(1, 1)}))

    wrapped, plain = network().to(memory_format=torch.channels_last), network()
    optimizer, other = RefinedSFAdamW(wrapped.parameters()), RefinedSFAdamW(plain.parameters(), lr=torch.tensor(1.0))
    for _ in range(3):
        wrapped[:2](torch.randn(4, 2, 5, 5)).sin().sum().backward()
        optimizer.step()
    expected = wrapped.state_dict()
    wrapped[0], wrapped[1] = torch.compile(wrapped[0]), checkpoint_wrapper(wrapped[1])
    save_checkpoint(tmp_path, torch.compile(wrapped), optimizer)
    assert sharded_sf.read_manifest(tmp_path).tensors.keys() == expected.keys()
    load_checkpoint(tmp_path, plain, other)
    assert_same_bits(plain.state_dict(), expected)
    assert other.param_groups[0]["lr"].item() == pytest.approx(2e-3)


class Scaled(nn.Linear):
    history = ()

    def get_extra_state(self):
        return {"history": self.history}

    def set_extra_state(self, state):
        self.history = state["history"]


def test_a_modules_extra_state(tmp_path):
    saved, loaded, plain = (nn.Sequential(kind(2, 2)) for kind in (Scaled, Scaled, nn.Linear))
    saved[0].history = (1.5, torch.tensor([2]))
    save_checkpoint(tmp_path, saved, RefinedSFAdamW(saved.parameters()))
    load_checkpoint(tmp_path, loaded, RefinedSFAdamW(loaded.parameters()))
    assert loaded[0].history == saved[0].history
    with pytest.raises(CheckpointError, match=r"the model lacks 0\._extra_state"):
        load_checkpoint(tmp_path, plain, RefinedSFAdamW(plain.parameters()))


@pytest.mark.parametrize("layout", ["sharded", "consolidated"])
def test_version_1_opens(layout):
    """The stored run took two steps of lr 0.5 with a gradient of 1 from `weight` = 0, ..., 5, with β1 = 0.5.

    So z moved by −1, x by −0.75 (the mean of −0.5 and −1), and y lies halfway. Never rewrite these files.
    """
    model, start = nn.Linear(3, 2), torch.arange(6.0).view(2, 3)
    model.bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(0))
    optimizer = RefinedSFAdamW([model.weight])
    assert sharded_sf.verify_checkpoint(STORED / layout).layout == layout
    assert load_checkpoint(STORED / layout, model, optimizer) == {"epoch": 1}
    assert sharded_sf.load_rank_state(STORED / layout, rank=0) == {"position": (3, b"\x01")}
    assert (model.bias.tolist(), model.count.item(), optimizer.param_groups[0]["betas"]) == ([8, 9], 7, (0.5, 0.75))
    state = optimizer.state[model.weight]
    assert (state["step"], state["weight_sum"]) == (2, 0.5)
    torch.testing.assert_close([state["z"], state["x"], model.weight], [start - 1, start - 0.75, start - 0.875])
    torch.testing.assert_close(state["v"], torch.full((2, 3), 1 - 0.75**2))


@pytest.mark.parametrize("layout", ["sharded", "consolidated"])
def test_the_reader_in_the_docs(layout):
    page, names = (Path(__file__).parents[2] / "docs/format.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert_same_bits(
        {"z": names["read_slot"](STORED / layout, "weight", "z")}, {"z": read_plainly(STORED / layout)["weight", "z"]}
    )
