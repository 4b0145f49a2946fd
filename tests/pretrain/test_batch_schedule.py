"""A batch that grows on a schedule."""

import random

import pytest

from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.loop import Observer, train
from tests.pretrain.support import mixture, take, tiny_config, tokens_of

SCHEDULE = {"batch_tokens": 6 * 16, "batch_schedule": [[3, 12 * 16], [5, 24 * 16]]}


def test_growing_batches_cut_the_same_series_of_sequences(text, shards):
    for data in (text, shards):
        batches = take(mixture(data, **SCHEDULE), 6)
        assert [len(batch.tokens) for batch in batches] == [6, 6, 12, 12, 24, 24]
        assert tokens_of(batches) == tokens_of(take(mixture(data), 7))
        skipping = take(mixture(data, **SCHEDULE, skip_batches=[[2, 3]]), 4)
        assert tokens_of(skipping) == tokens_of([batches[0], *batches[3:]])


def test_the_tokens_of_a_run_are_those_of_its_batches():
    generator = random.Random(0)
    for _ in range(200):
        schedule = {first: generator.randint(1, 9) for first in sorted(generator.sample(range(2, 30), 3))}
        skips = [sorted(generator.choices(range(1, 40), k=2)) for _ in range(generator.randint(0, 3))]
        sizes, size = [], 1
        for batch in range(1, 100):
            size = schedule.get(batch, size)
            sizes += [size] * all(not first <= batch <= last for first, last in skips)
        config = TrainConfig(context=1, batch_tokens=1, batch_schedule=list(schedule.items()), skip_batches=skips)
        steps = generator.randint(0, 50)
        assert config.tokens_in_steps(steps) == sum(sizes[:steps])


def test_a_later_batch_that_does_not_divide_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"9 sequences does not divide among 2 ranks.*batch_schedule"):
        TrainConfig(batch_schedule=[(1000, 9 * 64)]).micro_batches(2)


class Curvature(Observer):
    """Sums Sophia's estimate of the Hessian, times the batch size that it multiplies it by."""

    def on_step(self, run, metrics):
        total = sum(state["h"].sum().item() for state in run.optimizer.state.values())
        self.value = total * run.optimizer.param_groups[0]["tokens_per_step"]


def test_sophia_estimates_the_same_curvature_after_the_batch_has_grown(shards, tmp_path):
    options = {"optimizer.name": "Sophia", "optimizer.lr": 0, "optimizer.betas": [0.9, 0], "steps": 11}
    options |= {"validate_every": 11, "save_every": 11, "micro_batch_size": 8}
    # Ten batches of either run hold 80 sequences, so the second estimate sees the same batch.
    growing = {"batch_tokens": 16, "batch_schedule": [[10, 71 * 16], [11, 8 * 16]]}
    train(tiny_config(tmp_path / "a", shards, **options, **growing), grown := Curvature())
    train(tiny_config(tmp_path / "b", shards, **options, batch_tokens=8 * 16), constant := Curvature())
    assert grown.value == pytest.approx(constant.value, rel=1e-5)
