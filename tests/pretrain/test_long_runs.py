"""Budgets in tokens or none, saves by elapsed time, and exports while training goes on."""

import threading

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharded_sf
from sharded_sf.checkpoint.save import finish_saves
from sharded_sf.pretrain.errors import ConfigError, Interrupted, TrainingError
from sharded_sf.pretrain.loop import Observer, train
from tests.pretrain.support import (
    Faults,
    assert_same_run,
    checkpoint,
    checkpoint_steps,
    contents_of,
    metrics_of,
    tiny_config,
    train_under,
    weights_of,
)

pytestmark = pytest.mark.usefixtures("unplotted")


def test_a_budget_in_tokens_ends_at_the_first_step_that_reaches_it(shards, tmp_path):
    cosine = {"optimizer.name": "AdamW", "optimizer.schedule": "cosine", "skip_batches": [[2, 2]]}
    cosine["batch_schedule"] = [[6, 2 * 192]]
    train(tiny_config(tmp_path / "steps", shards, **cosine))
    config = tiny_config(tmp_path / "tokens", shards, **cosine, steps=None, tokens="1.2e3")  # 4 × 192 + 1.1 × 384
    with pytest.raises(Interrupted):
        train(config, Faults(signal_after=2))
    for _ in range(2):
        train(config)
        assert_same_run(tmp_path / "steps", tmp_path / "tokens")
    with pytest.raises(ConfigError, match="past tokens 900"):
        train(tiny_config(tmp_path / "tokens", shards, **cosine, steps=None, tokens=900))


def test_a_budget_in_tokens_counts_the_batches_as_they_were(shards, tmp_path):
    train(tiny_config(tmp_path, shards, steps=2))
    train(tiny_config(tmp_path, shards, steps=None, tokens=6 * 192, batch_tokens=2 * 192))
    assert [record["tokens"] // 192 for record in metrics_of(tmp_path)] == [1, 2, 4, 6]


def test_a_run_with_no_budget_leaves_a_finished_model_each_time_that_it_is_stopped(shards, tmp_path):
    endless = tiny_config(tmp_path / "endless", shards, steps=None)
    for step in (4, 7):
        with pytest.raises(Interrupted, match=f"step {step}"):
            train(endless, Faults(signal_after=step - 1))
        train(tiny_config(tmp_path / "bounded", shards, steps=step))
        assert_same_run(tmp_path / "bounded", tmp_path / "endless")
        (tmp_path / f"endless/model/note-{step}").touch()
    assert not (tmp_path / "endless/abandoned").exists(), "each requeue would add a model"
    assert (tmp_path / "endless/model/note-4").exists()


def test_a_save_is_due_when_its_minutes_have_passed(shards, tmp_path, monkeypatch):
    class Clock(Observer):
        """Each step takes a minute, and its save ends within it."""

        seconds = 0

        def monotonic(self):
            return self.seconds

        def on_step(self, run, metrics):
            finish_saves()
            self.seconds += 60

    monkeypatch.setattr("sharded_sf.pretrain.checkpoints.time", clock := Clock())
    train(tiny_config(tmp_path, shards, steps=15, save_every=10, save_every_minutes=2.5, keep_last=9), clock)
    assert checkpoint_steps(tmp_path) == [4, 8, 10, 14, 15]


def exported(output_dir, step):
    return load_file(output_dir / f"exports/step-{step:08}/model.safetensors")


def assert_equal_weights(ours, theirs, dtype=torch.float32):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name].dtype != dtype or not ours[name].equal(theirs[name].to(dtype))] == []


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("fsdp2", {"optimizer.kwargs.storage": "compact", "export_dtype": "bfloat16"}),
        ("zero2-bf16", {}),
        ("zero3", {"optimizer.name": "AdamW"}),
    ],
)
def test_an_export_is_x_of_its_step_and_changes_no_result(engine, options, ranks, shards, tmp_path):
    exporting, plain = tmp_path / "exporting", tmp_path / "plain"
    config = tiny_config(exporting, shards, **options, export_every=3, keep_last=1, micro_batch_size=6)
    assert ranks(2).run(train_under, engine, config) == [None] * 2
    config = tiny_config(plain, shards, **options | {"export_dtype": None}, save_every=3, micro_batch_size=6)
    assert ranks(2).run(train_under, engine, config) == [None] * 2
    assert_same_run(plain, exporting)

    dtype = getattr(torch, options.get("export_dtype", "float32"))
    sharded_sf.export_model(checkpoint(plain, 3), tmp_path / "model")
    assert_equal_weights(exported(exporting, 3), weights_of(tmp_path), dtype)  # from x alone
    assert_equal_weights(exported(exporting, 6), weights_of(plain), dtype)  # from that step's checkpoint
    assert AutoModelForCausalLM.from_pretrained(exporting / "exports/step-00000003").dtype == dtype
    assert AutoTokenizer.from_pretrained(exporting / "exports/step-00000003").eos_token_id == 256
    assert checkpoint_steps(exporting) == [6]
    assert sorted(path.name for path in exporting.glob(".*")) == [".ledger.json", ".lock"]


def test_training_goes_on_while_an_export_is_made_and_its_checkpoint_waits_for_it(shards, tmp_path, monkeypatch):
    may_export, export_model = threading.Event(), sharded_sf.export_model

    def held_up(*arguments, **options):
        assert may_export.wait(100)
        export_model(*arguments, **options)

    class Releases(Observer):
        def on_step(self, run, metrics):
            if metrics["step"] == 9:
                may_export.set()

    monkeypatch.setattr(sharded_sf, "export_model", held_up)
    train(tiny_config(tmp_path, shards, steps=9, save_every=1, keep_last=1, export_every=5), Releases())
    assert [path.name for path in (tmp_path / "exports").iterdir()] == ["step-00000005"]
    assert checkpoint_steps(tmp_path) == [9]


def test_an_export_that_fails_stops_the_run_and_is_made_at_the_resume(shards, tmp_path, monkeypatch):
    def fails(*arguments, **options):
        raise sharded_sf.CheckpointError("No space left on device")

    train(tiny_config(tmp_path / "whole", shards, export_every=3))
    config = tiny_config(tmp_path / "broken", shards, export_every=3, save_every=4)
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="cannot save: No space"):
        patch.setattr(sharded_sf, "export_model", fails)
        train(config)
    train(config)
    assert contents_of(tmp_path / "broken/exports").keys() == contents_of(tmp_path / "whole/exports").keys()
    assert_equal_weights(exported(tmp_path / "broken", 3), exported(tmp_path / "whole", 3))
