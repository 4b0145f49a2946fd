"""Resuming: after a kill, with changed options, and from an earlier checkpoint."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import sharded_sf
from sharded_sf.pretrain.errors import ConfigError, Interrupted, TrainingError
from sharded_sf.pretrain.loop import train
from tests.pretrain.support import (
    GPT2,
    Faults,
    assert_same_run,
    checkpoint,
    checkpoint_steps,
    documents,
    metrics_of,
    tiny_config,
    write_fineweb,
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("finished")
    train(tiny_config(folder, text))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A copy of a run that has finished at step 6, with checkpoints at steps 2, 4 and 6."""
    return shutil.copytree(finished, tmp_path / "run")


def test_more_steps_extend_a_finished_run_and_the_data_may_move(run, text, tmp_path):
    train(tiny_config(tmp_path / "whole", text, steps=9))
    train(tiny_config(run, shutil.copy(text, tmp_path / "moved.parquet"), steps=9))
    assert_same_run(tmp_path / "whole", run)


def kill_in_a_save(run):
    (checkpoint(run, 6) / "manifest.json").unlink()
    shutil.rmtree(run / "model")


def kill_in_a_line_of_metrics(run):
    shutil.rmtree(checkpoint(run, 6))
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-30])


def kill_before_the_first_save(run):
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "model")


def kill_before_the_export(run):
    shutil.rmtree(run / "model")


def flip_a_bit(run, step=6):
    (file,) = checkpoint(run, step).glob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)


def cut_the_manifest(run):
    (checkpoint(run, 6) / "manifest.json").write_text("{")


@pytest.mark.parametrize(
    "fault",
    [
        *(kill_in_a_save, kill_in_a_line_of_metrics, kill_before_the_first_save, kill_before_the_export),
        *(flip_a_bit, cut_the_manifest),
    ],
)
def test_the_same_command_mends_what_a_fault_left(fault, run, finished, text):
    fault(run)
    train(tiny_config(run, text))
    assert_same_run(finished, run)
    assert checkpoint_steps(run) == [2, 4, 6]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(run, finished, text):
    for step in (2, 4, 6):
        flip_a_bit(run, step)
    with pytest.raises(TrainingError, match="cannot resume"):
        train(tiny_config(run, text))
    assert_same_run(finished, run)


def test_a_model_whose_checkpoints_were_deleted_is_not_replaced(run, finished, text):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(ConfigError, match="a new run would replace it"):
        train(tiny_config(run, text, seed=1))
    assert_same_run(finished, run)


def test_changed_hyperparameters_are_applied_and_logged(run, text):
    changes = {"lr": 1e-3, "betas": [0.9, 0.98], "weight_decay": 0.05, "kwargs": {"decoupling_c": 2.0}}
    train(tiny_config(run, text, steps=7, **{f"optimizer.{name}": value for name, value in changes.items()}))
    last = metrics_of(run)[-1]
    assert last["lr"] == 1e-3
    assert last["c"] == pytest.approx(0.1 * 2 * 1e-6 / (5.25 * 9e-6 + 1e-6))
    groups = sharded_sf.read_manifest(checkpoint(run, 7)).groups
    assert [(group["weight_decay"], list(group["betas"])) for group in groups] == [
        (0.05, [0.9, 0.98]),
        (0, [0.9, 0.98]),
    ]
    log = (run / "train.log").read_text()
    assert "Changed optimizer.lr: 0.003 -> 0.001" in log
    assert "Changed optimizer.kwargs.decoupling_c: unset -> 2.0" in log


def test_a_changed_batch_size_goes_on_through_the_same_data(run, text, tmp_path):
    train(tiny_config(run, text, steps=7, batch_tokens=24 * 16, optimizer__lr=0))
    halves = shutil.copytree(checkpoint(run, 6), tmp_path / "start")
    train(tiny_config(tmp_path / "halves", text, steps=8, resume_from=halves, optimizer__lr=0))
    first, second = metrics_of(tmp_path / "halves")
    assert metrics_of(run)[-1]["loss"] == pytest.approx((first["loss"] + second["loss"]) / 2, rel=1e-6)
    assert metrics_of(run)[-1]["tokens"] == second["tokens"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.config.rms_norm_eps": 0.1}, r"the model .*rms_norm_eps: 1e-06 -> 0\.1"),
        ({"model.config.num_hidden_layers": 1, "new_phase": True}, "num_hidden_layers: 2 -> 1"),
        ({"data.tokenizer": GPT2, "new_phase": True}, "the tokenizer .*size: 257 -> 50257"),
        ({"data.text_column": "url"}, "the data .*content of source 1.*--new_phase"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"context": 8}, "context: 16 -> 8"),
        ({"optimizer.name": "AdamW"}, "the optimizer .*RefinedSFAdamW -> torch.AdamW"),
        ({"steps": 5}, "past steps 5"),
        ({"skip_batches": [[5, 9]]}, "already trained on batch 5"),
    ],
)
def test_another_run_is_refused_with_the_difference_named(changes, named, run, finished, text):
    with pytest.raises(ConfigError, match=named):
        train(tiny_config(run, text, **changes))
    assert_same_run(finished, run)


def test_other_data_or_weights_at_the_same_path_are_refused(pretrained, text, tmp_path):
    data, start = shutil.copy(text, tmp_path), shutil.copytree(pretrained["model.name"], tmp_path / "start")
    config = tiny_config(tmp_path / "run", data, **{**pretrained, "model.name": start}, steps=1)
    train(config)
    write_fineweb(tmp_path / text.name, [*documents(299), "another last document"])
    with pytest.raises(ConfigError, match="content of source 1"):
        train(config)
    model = AutoModelForCausalLM.from_pretrained(pretrained["model.name"])
    torch.nn.init.zeros_(model.model.norm.weight)
    model.save_pretrained(start)
    with pytest.raises(ConfigError, match="initial weights"):
        train(config)


def test_a_new_phase_restarts_the_average_once(run, shards):
    options = {"new_phase": True, "optimizer.kwargs": {"decoupling_c": None}}
    train(tiny_config(run, shards, **options, steps=8))
    train(tiny_config(run, shards, **options, steps=10))
    assert [record["c"] for record in metrics_of(run)[6:]] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])


def test_a_run_goes_back_once_and_skips_the_batches_of_a_spike(run, finished, text, tmp_path):
    skip = {"skip_batches": [[3, 5]], "steps": 9}
    train(tiny_config(tmp_path / "never saw them", text, **skip))
    config = tiny_config(run, text, **skip, resume_from=checkpoint(run, 2), keep_last=1)
    with pytest.raises(Interrupted):
        train(config, Faults(signal_after=4))
    assert checkpoint_steps(run) == [2, 4, 5]  # no step has tried the weights of step 5 yet
    train(config)  # as a requeued job would

    assert [record["batch"] for record in metrics_of(run)] == [1, 2, *range(6, 13)]
    assert_same_run(tmp_path / "never saw them", run)
    assert metrics_of(run / "abandoned/1") == metrics_of(finished)
    sharded_sf.verify_checkpoint(run / "abandoned/1/step-00000006")


def test_a_refusal_names_the_option_that_caused_it(tmp_path, text):
    def go(**changes):
        train(tiny_config(tmp_path, text, **{"optimizer.name": "AdamW", "steps": 2} | changes))

    go(steps=1)
    origin = rf"parquet \(files: 1, bytes: {text.stat().st_size:,}\)"
    with pytest.raises(ConfigError, match=rf"validation_tokens: 150 -> 400.*was .*{origin} and is .*{origin}"):
        go(data__validation_tokens=400)
    with pytest.raises(ConfigError, match=r"max_exp_avg_sq.*amsgrad: unset -> True"):
        go(optimizer__kwargs={"amsgrad": True})
    go(optimizer__kwargs={"eps": 1e-6})
    assert checkpoint_steps(tmp_path) == [1, 2]
