"""The loss in chunks, against the loss of whole logits."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sharded_sf.pretrain import loss
from sharded_sf.pretrain.loss import NO_LABEL, Loss
from tests.pretrain.support import TINY_LLAMA, metrics_of, tiny_config, train_under, weights_of

VOCABULARY = 320


def in_chunks_of(rows):
    return mock.patch.dict(loss.CHUNK_LOGITS, dict.fromkeys(loss.CHUNK_LOGITS, rows * VOCABULARY))


def model_and_loss(kind, **settings):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": None, "initializer_range": 0.3}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY_LLAMA, **shared, **settings)).eval()
    summed = Loss(model, lambda tokens: model(tokens, use_cache=False), torch.device("cpu"), compiled=False)
    with torch.no_grad(), in_chunks_of(8):
        summed.enable_chunks()
    return model, summed


@pytest.mark.parametrize(
    ("kind", "settings", "chunk_rows"),
    [
        ("llama", {"tie_word_embeddings": True}, 8),
        ("phi", {}, 8),  # its output layer has a bias
        ("mixtral", {"output_router_logits": True}, 8),
        ("gemma2", {"head_dim": 8}, None),  # these three change their logits after the output layer
        ("cohere", {}, None),
        ("granite", {"logits_scaling": 1.01}, None),
    ],
)
def test_the_loss_and_gradients_are_the_models_own(kind, settings, chunk_rows):
    model, summed = model_and_loss(kind, **settings)
    assert summed.chunk_rows == chunk_rows
    rows = torch.randint(VOCABULARY, (3, 12))  # 33 labels, so the last chunk is short
    labels = rows[:, 1:].clone()
    labels[0, 2:11] = NO_LABEL

    def with_gradients(value):
        return value, torch.autograd.grad(value / 7, list(model.parameters()))

    logits = model(rows[:, :-1]).logits
    expected = with_gradients(
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    )
    torch.testing.assert_close(with_gradients(summed(rows[:, :-1], labels)[0]), expected)
    with torch.no_grad():
        torch.testing.assert_close(summed(rows[:, :-1], labels)[0], expected[0])


def trained_in_chunks(engine, config):
    """Returns the most rows of logits that were there at once."""
    rows, of_logits = [], Loss._of_logits

    def recorded(self, logits, labels):
        rows.append(len(logits))
        return of_logits(self, logits, labels)

    with in_chunks_of(16), mock.patch.object(Loss, "_of_logits", recorded):
        assert train_under(engine, config) is None
    return max(rows)


@pytest.mark.parametrize(
    ("engine", "optimizer"),
    [("fsdp2", "Sophia"), *((each, "RefinedSFAdamW") for each in ("zero3", "ddp-bf16", "fsdp2-bf16", "zero2-bf16"))],
)
def test_chunks_change_only_the_rounding_of_a_run(ranks, engine, optimizer, shards, tmp_path):
    options = {"optimizer.name": optimizer, "steps": 3} | (
        {} if optimizer == "Sophia" else {"optimizer.kwargs.eps": 1e-3}
    )
    assert ranks(2).run(trained_in_chunks, engine, tiny_config(tmp_path / "chunks", shards, **options)) == [16] * 2
    assert ranks(2).run(train_under, engine, tiny_config(tmp_path / "whole", shards, **options)) == [None] * 2
    tolerance = 1e-2 if "bf16" in engine else 1e-5
    for ours, expected in zip(metrics_of(tmp_path / "chunks"), metrics_of(tmp_path / "whole"), strict=True):
        assert ours == pytest.approx(expected, rel=tolerance)
    whole = weights_of(tmp_path / "whole")
    for name, weight in weights_of(tmp_path / "chunks").items():
        assert (weight - whole[name]).norm() <= tolerance * weight.norm(), name
