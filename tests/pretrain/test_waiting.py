"""The host runs ahead of the device, and that changes no result."""

import sys
import time
from unittest import mock

import pytest
import torch

from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.errors import DataError, DivergedError
from sharded_sf.pretrain.loop import Observer, train
from sharded_sf.pretrain.report import read_metrics
from sharded_sf.pretrain.run import TrainingRun
from tests.pretrain.support import assert_same_run, checkpoint_steps, metrics_of, tiny_config, train_under

pytestmark = pytest.mark.usefixtures("unplotted")
RARELY = {"steps": 12, "validate_every": 6, "save_every": 12}


def test_a_quiet_step_is_read_only_once_the_next_gradient_is_queued(tmp_path, shards, monkeypatch):
    events = []

    def recording(owner, name, event):
        def recorded(*arguments):
            caller = sys._getframe(1).f_globals["__name__"]
            if caller not in ("sharded_sf.kernels.cpu", "sharded_sf.ranks.tree"):  # these never see a GPU's tensor
                events.append(event(*arguments))
            return method(*arguments)

        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, recorded)

    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        recording(torch.Tensor, name, lambda *_: "read")
    recording(TrainingRun, "take_gradient", lambda _, step, __: f"gradient {step}")
    recording(TrainingRun, "update", lambda _, step, __: f"update {step}")
    train(tiny_config(tmp_path, shards, **RARELY, max_grad_norm=0.1))
    quiet = events[events.index("gradient 2") : events.index("gradient 6")]
    assert quiet == [event for step in range(2, 6) for event in (f"gradient {step}", "read", f"update {step}")]


def with_nan_in(steps, engine, config, observer=None):
    accumulate = TrainingRun.take_gradient

    def spoilt(run, step, tokens):
        loss = run._loss
        with mock.patch.object(run, "_loss", lambda rows: loss(rows) * (torch.nan if step in steps else 1)):
            return accumulate(run, step, tokens)

    with mock.patch.object(TrainingRun, "take_gradient", spoilt):
        return train_under(engine, config, observer)


@pytest.mark.parametrize(
    ("engine", "optimizer"),
    [("ddp", "RefinedSFAdamW"), ("fsdp2", "RefinedSFMuon"), ("ddp", "Sophia"), ("ddp", "AdamW"), ("zero2", "Muon")],
)
def test_running_ahead_equals_waiting_also_when_steps_are_skipped(ranks, engine, optimizer, shards, tmp_path):
    skipped = (1, 3, 4, 6, 10)
    for name, observer in ("ahead", None), ("waiting", Observer()):
        config = tiny_config(tmp_path / name, shards, **RARELY, optimizer__name=optimizer)
        assert ranks(2).run(with_nan_in, skipped, engine, config, observer) == [None] * 2
    assert_same_run(tmp_path / "ahead", tmp_path / "waiting")
    assert tuple(record["step"] for record in metrics_of(tmp_path / "ahead") if "skipped" in record) == skipped


def test_a_run_that_diverges_between_validations_stops_at_that_step(shards, tmp_path):
    error = with_nan_in((2, 3), "ddp", tiny_config(tmp_path, shards, **RARELY, max_skipped_steps=2))
    assert isinstance(error, DivergedError)
    assert [record["step"] for record in metrics_of(tmp_path)] == [1, 2, 3]


def disturbing_batch(number, disturb):
    batches = Mixture.batches

    def disturbed(*arguments):
        for batch in batches(*arguments):
            if batch.number == number:
                disturb()
            yield batch

    return mock.patch.object(Mixture, "batches", disturbed)


def test_bad_data_saves_the_step_that_was_still_unread(shards, tmp_path):
    config = tiny_config(tmp_path / "broken", shards, **RARELY)
    with disturbing_batch(5, mock.Mock(side_effect=DataError("a bad line"))):
        assert isinstance(with_nan_in((3,), "ddp", config), DataError)
    assert checkpoint_steps(config.output_dir) == [3]
    assert with_nan_in((3,), "ddp", config) is None
    assert with_nan_in((3,), "ddp", tiny_config(tmp_path / "whole", shards, **RARELY)) is None
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_the_log_shows_a_wait_for_data(shards, tmp_path):
    with disturbing_batch(4, lambda: time.sleep(0.3)):
        train(tiny_config(tmp_path, shards))
    assert read_metrics(tmp_path)[2]["data_wait_seconds"] >= 0.3  # a batch is fetched one step ahead
