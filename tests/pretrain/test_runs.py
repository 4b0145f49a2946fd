"""What a run does and writes, in one process."""

import math
import resource
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharded_sf
from sharded_sf.checkpoint.save import finish_saves
from sharded_sf.pretrain.errors import ConfigError, DivergedError, Interrupted, TrainingError
from sharded_sf.pretrain.loop import Observer, train
from sharded_sf.pretrain.report import read_metrics
from tests.pretrain.support import (
    GPT2,
    Faults,
    assert_same_run,
    checkpoint_steps,
    metrics_of,
    mixture,
    take,
    tiny_config,
    weights_of,
)


def test_a_run_logs_plots_samples_and_exports_a_model_with_its_tokenizer(tmp_path, text, shards, capsys):
    sources = [{"path": str(text), "name": "web", "weight": 3}, {"path": str(shards), "name": "shards"}]
    train(tiny_config(tmp_path, data__sources=sources, trackers=["tensorboard"], sample_tokens=20, peak_tflops=1))

    records = read_metrics(tmp_path)
    assert [record["step"] for record in records if "val_loss" in record] == [3, 6]
    last = records[-1]
    assert (last["tokens"], last["lr"]) == (6 * 192, 3e-3)
    assert last["c"] == pytest.approx(5 / 5.25)  # (1 − β1)·C·γ² / Σγ², after a warm-up of two steps
    assert last["val_loss"] == pytest.approx(0.75 * last["val_loss/web"] + 0.25 * last["val_loss/shards"])
    assert last["val_perplexity"] == pytest.approx(math.exp(last["val_loss"]))
    flops = 6 * sum(weight.numel() for weight in weights_of(tmp_path).values()) + 12 * 2 * 16 * 16
    assert last["mfu"] == pytest.approx(last["tokens_per_second"] * flops / 1e12)
    assert 0.1 < last["peak_memory_gib"] < 100

    events = EventAccumulator(str(tmp_path / tmp_path.name)).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([each["loss"] for each in records])
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    shown = capsys.readouterr()
    assert "6/6" in shown.err and len(shown.out.partition("A sample from the model:\n")[2]) > 5

    sharded_sf.export_model(tmp_path / "checkpoints/step-00000004", tmp_path / "earlier")
    for folder in ("model", "earlier"):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / folder)
        assert tokenizer.encode("naïve 水\n") == list("naïve 水\n".encode())
        assert AutoModelForCausalLM.from_pretrained(tmp_path / folder).config.eos_token_id == tokenizer.eos_token_id


SMALL_MODELS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},  # has dropout, and ties its embeddings
    "mixtral": {
        **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "sliding_window": 4},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "output_router_logits": True},
    },
}


def test_dropout_is_the_same_after_a_resume_and_with_activation_checkpointing(tmp_path, shards):
    options = {"model.name": "gpt2", "model.config": SMALL_MODELS["gpt2"]}
    train(tiny_config(tmp_path / "whole", shards, **options))
    train(tiny_config(tmp_path / "broken", shards, **options, steps=3))
    with mock.patch("transformers.modeling_utils.checkpoint", wraps=torch.utils.checkpoint.checkpoint) as recomputed:
        train(tiny_config(tmp_path / "broken", shards, **options, model__activation_checkpointing=True))
    assert recomputed.call_count == 3 * 4 * 2  # steps, micro-batches, blocks
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_the_loss_is_the_models_own_with_experts_and_a_sliding_window(tmp_path, shards):
    options = {"model.name": "mixtral", "model.config": SMALL_MODELS["mixtral"], "micro_batch_size": 12}
    train(tiny_config(tmp_path, shards, **options, steps=1, optimizer__lr=0))
    tokens = torch.from_numpy(take(mixture(shards), 1)[0].tokens).long()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    expected = model(tokens[:, :-1], labels=tokens[:, :-1], shift_labels=tokens[:, 1:].contiguous()).loss
    assert metrics_of(tmp_path)[0]["loss"] == pytest.approx(expected.item(), rel=1e-6)


def test_a_model_from_the_hub_is_built_from_its_config_with_the_gpt2_tokenizer(tmp_path, text):
    options = {"model.name": GPT2, "model.config": SMALL_MODELS["gpt2"], "data.tokenizer": GPT2}
    train(tiny_config(tmp_path, text, **options, steps=1))
    assert metrics_of(tmp_path)[0]["loss"] == pytest.approx(math.log(50257), rel=0.01)
    assert AutoTokenizer.from_pretrained(tmp_path / "model").encode("Hello world") == [15496, 995]


def test_compiling_takes_one_graph_for_all_blocks_and_changes_only_the_rounding(tmp_path, shards):
    train(tiny_config(tmp_path / "eager", shards))
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    train(tiny_config(tmp_path / "compiled", shards, model__compile=True, sample_tokens=5))
    # A block, the last norm and the loss; with and without gradients.
    assert counters["stats"]["unique_graphs"] - before == 6
    # Inductor fuses and reorders arithmetic, so the runs agree to rounding and not to the bit.
    for eager, compiled in zip(metrics_of(tmp_path / "eager"), metrics_of(tmp_path / "compiled"), strict=True):
        assert compiled == pytest.approx(eager, rel=1e-5)
    torch.testing.assert_close(weights_of(tmp_path / "compiled"), weights_of(tmp_path / "eager"), atol=1e-5, rtol=0)


class WatchesSophia(Observer):
    def on_step(self, run, metrics):
        metrics["h"] = sum(state["h"].sum().item() for state in run.optimizer.state.values())
        metrics["t"] = max(int(state["step"]) for state in run.optimizer.state.values())


def test_sophia_estimates_its_hessian_every_tenth_step_without_taking_one(tmp_path, shards):
    train(tiny_config(tmp_path, shards, optimizer__name="Sophia", steps=12, save_every=12), WatchesSophia())
    h = [record["h"] for record in metrics_of(tmp_path)]
    assert h == [h[0]] * 10 + [h[10]] * 2 and 0 < h[0] < h[10]
    assert [record["t"] for record in metrics_of(tmp_path)] == list(range(1, 13))


def test_the_last_few_checkpoints_and_every_nth_are_kept(tmp_path, shards):
    train(tiny_config(tmp_path, shards, steps=11, save_every=1, keep_last=2, keep_every=4))
    assert checkpoint_steps(tmp_path) == [4, 8, 10, 11]


def test_a_run_of_bad_gradients_stops_the_job_and_keeps_the_last_good_checkpoint(tmp_path, shards):
    config = tiny_config(tmp_path, shards, steps=20, save_every=1, keep_last=1, max_skipped_steps=3)
    with pytest.raises(DivergedError, match="step 7: the gradient has not been finite for 3 steps"):
        train(config, Faults(nan_in=[2, 3, 5, 6, 7]))
    assert checkpoint_steps(tmp_path) == [1, 4]  # the weights of step 4 never gave a finite gradient
    assert [record["step"] for record in metrics_of(tmp_path) if record["grad_norm"] is None] == [2, 3, 5, 6, 7]
    assert "step 5: skipped" in (tmp_path / "train.log").read_text()


def test_weights_that_blow_up_are_a_divergence(tmp_path, shards):
    with pytest.raises(DivergedError):
        train(tiny_config(tmp_path, shards, optimizer__lr=1e30, steps=20))


def test_the_time_limit_saves_and_stops(tmp_path, shards):
    with pytest.raises(Interrupted, match="step 1"):
        train(tiny_config(tmp_path, shards, time_limit_minutes=1e-9))
    assert checkpoint_steps(tmp_path) == [1]


def test_a_failed_write_stops_the_run_with_its_error(tmp_path, shards):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillsTheDisk(Observer):
        def on_step(self, run, metrics):
            if metrics["step"] == 3:
                finish_saves()
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    try:
        with pytest.raises(TrainingError, match=r"cannot save: .*step-00000004"):
            train(tiny_config(tmp_path, shards, steps=1000, keep_last=1), FillsTheDisk())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert metrics_of(tmp_path)[-1]["step"] <= 6
    sharded_sf.verify_checkpoint(tmp_path / "checkpoints/step-00000002")


def test_a_second_run_cannot_write_to_the_same_folder(tmp_path, shards):
    class StartsAnother(Observer):
        def on_start(self, run, step):
            train(tiny_config(tmp_path, shards, timeout_seconds=0.1))

    with pytest.raises(ConfigError, match="another run is writing"):
        train(tiny_config(tmp_path, shards), StartsAnother())


def test_an_unknown_tracker_is_named(tmp_path, shards):
    with pytest.raises(ConfigError, match="tensorbored"):
        train(tiny_config(tmp_path, shards, trackers=["tensorbored"]))
