"""Attention that stays inside documents, and a growing batch, against documents that are run one by one."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sharded_sf.pretrain.errors import ConfigError, DataError, Interrupted
from sharded_sf.pretrain.loop import train
from tests.pretrain.support import (
    TINY_LLAMA,
    Faults,
    assert_same_run,
    checkpoint_steps,
    metrics_of,
    mixture,
    take,
    tiny_config,
    train_under,
    weights_of,
)

# On two ranks, both the size of a micro-batch and their number change.
GROWING = {"batch_tokens": 6 * 16, "batch_schedule": [[2, 12 * 16], [4, 18 * 16]], "micro_batch_size": 6}
# Plain SGD follows the scale of the gradient, which a wrong count of micro-batches would change.
SGD = {"optimizer.name": "torch.optim.SGD", "optimizer.lr": 0.1, "optimizer.weight_decay": 0}
OPTIONS = {**GROWING, **SGD, "optimizer.warmup_steps": 0, "max_grad_norm": None, "mask_documents": True}
OPTIONS |= {"steps": 4, "validate_every": 4, "save_every": 4}


def loss_of_separate_documents(model, rows):
    """The mean loss, with a forward pass for each document: from an end-of-text token to the next."""
    total, labels = 0, 0
    for row in rows:
        bounds = np.union1d([0, len(row) - 1], np.flatnonzero(row == 256))
        for start, end in pairwise(bounds):
            tokens = torch.from_numpy(row[start : end + 1].astype(np.int64))
            logits = model(tokens[None, :-1]).logits[0]
            total = total + torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="sum")
        labels += len(row) - 1
    return total / labels


@pytest.fixture(scope="module")
def short_documents(tmp_path_factory):
    generator, file = np.random.default_rng(0), tmp_path_factory.mktemp("short") / "a.npy"
    np.save(file, np.where(generator.random(3000) < 0.12, 256, generator.integers(20, size=3000)))
    return file


@pytest.fixture(scope="module")
def plain_loop(pretrained, short_documents):
    model = AutoModelForCausalLM.from_pretrained(pretrained["model.name"], dtype=torch.float32)
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), mixture(short_documents)
    rows, records = np.concatenate([batch.tokens for batch in take(data, 4)]), []
    for start, end in (0, 6), (6, 18), (18, 30), (30, 48):
        loss = loss_of_separate_documents(model, rows[start:end])
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        records.append({"loss": loss.item(), "grad_norm": norm.item(), "tokens": end * 16})
        optimizer.step()
        optimizer.zero_grad()
    validation = np.split(data.sources[0].validation, range(17, 150, 17))
    records[-1]["val_loss"] = loss_of_separate_documents(model, validation).item()
    return records, model.state_dict()


def assert_follows(plain_loop, output_dir, tolerance=1e-5):
    records, weights = plain_loop
    for expected, record in zip(records, metrics_of(output_dir), strict=True):
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=tolerance)
    for name, weight in weights_of(output_dir).items():
        assert (weight - weights[name]).norm() <= 3 * tolerance * weights[name].norm(), name


@pytest.mark.parametrize(
    "engine", ["ddp", "fsdp2", "hsdp", "zero0", "zero1", "zero2", "zero3", "zero3-offload", "zero1-bf16"]
)
def test_an_engine_follows_the_plain_loop_and_resumes_bit_for_bit(
    ranks, engine, plain_loop, pretrained, short_documents, tmp_path
):
    whole, broken = (tiny_config(tmp_path / name, short_documents, **pretrained, **OPTIONS) for name in "ab")
    assert ranks(2).run(train_under, engine, whole) == [None] * 2
    assert_follows(plain_loop, whole.output_dir, 1e-2 if "bf16" in engine else 1e-5)
    endings = ranks(2).run(train_under, engine, broken, Faults(signal_after=1))
    assert [type(ending) for ending in endings] == [Interrupted] * 2
    assert checkpoint_steps(broken.output_dir) == [2]
    assert ranks(2).run(train_under, engine, broken) == [None] * 2
    assert_same_run(whole.output_dir, broken.output_dir)


def test_a_growing_batch_goes_on_across_numbers_of_ranks(ranks, plain_loop, pretrained, short_documents, tmp_path):
    for engine, size, steps in [("zero2", 3, 1), ("fsdp2", 2, 3)]:
        config = tiny_config(tmp_path, short_documents, **pretrained, **OPTIONS | {"steps": steps})
        assert ranks(size).run(train_under, engine, config) == [None] * size
    train(tiny_config(tmp_path, short_documents, **pretrained, **OPTIONS))
    assert_follows(plain_loop, tmp_path)


GROUPED = TINY_LLAMA | {"num_key_value_heads": 1, "initializer_range": 0.3}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", GROUPED | {"_attn_implementation": "eager"}),
        ("mistral", GROUPED | {"sliding_window": 4}),
        ("mixtral", GROUPED | {"num_local_experts": 4}),
        ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    ],
)
def test_other_models_keep_documents_apart(short_documents, tmp_path, name, settings):
    options = {"model.name": name, "model.config": settings, "optimizer.lr": 0, "steps": 1, "sample_tokens": 3}
    train(tiny_config(tmp_path, short_documents, **options, mask_documents=True))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    expected = loss_of_separate_documents(model, take(mixture(short_documents), 1)[0].tokens).item()
    assert metrics_of(tmp_path)[0]["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mamba", {"hidden_size": 16, "num_hidden_layers": 1}),
        ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}),
        ("bloom", {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
        ("openai-gpt", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
        ("llama", TINY_LLAMA | {"_attn_implementation": "causal_sdpa"}),
    ],
)
def test_a_model_that_would_ignore_the_mask_is_refused(short_documents, tmp_path, name, settings):
    with pytest.raises(ConfigError, match="would ignore mask_documents"):
        train(tiny_config(tmp_path, short_documents, model__name=name, model__config=settings, mask_documents=True))


def test_tokens_with_no_end_of_text_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000) % 200)
    with pytest.raises(DataError, match="would mask nothing"):
        mixture(tmp_path, mask_documents=True)
