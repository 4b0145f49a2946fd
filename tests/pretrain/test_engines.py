"""The trainer under every engine, against a plain loop."""

import os
import time
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import sharded_sf
from sharded_sf.pretrain.errors import ConfigError, DataError, Interrupted
from sharded_sf.pretrain.loop import Observer, train
from tests.pretrain.support import (
    Faults,
    assert_same_run,
    checkpoint_steps,
    documents,
    metrics_of,
    mixture,
    take,
    tiny_config,
    train_under,
    weights_of,
    write_jsonl,
)
from tests.ranks import TIMEOUT

MAX_NORM = 0.9
NAN_STEP = 2
# With the usual ε, a step follows the sign of gradients that are mere rounding, and is blind to their scale.
EPS = 1e-3


@pytest.fixture(scope="module")
def plain_loop(pretrained, shards):
    """Six steps on whole batches in one process, with the model's own loss and the optimizer's own warm-up."""
    model = AutoModelForCausalLM.from_pretrained(pretrained["model.name"], dtype=torch.float32)
    norms = [weight for name, weight in model.named_parameters() if "norm" in name]
    matrices = [weight for name, weight in model.named_parameters() if "norm" not in name]
    optimizer = sharded_sf.RefinedSFAdamW(
        [{"params": matrices, "weight_decay": 0.1}, {"params": norms}], lr=0.01, eps=EPS, warmup_steps=2
    )
    data = mixture(shards)
    records = []
    for step, batch in enumerate(take(data, 6), 1):
        tokens = torch.from_numpy(batch.tokens).long()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        records.append({"loss": loss.item(), "grad_norm": norm.item()})
        if step != NAN_STEP:
            optimizer.step()
        optimizer.zero_grad()
    assert max(record["grad_norm"] for record in records) > 1.2 * MAX_NORM
    optimizer.eval()
    windows = torch.from_numpy(data.sources[0].validation.astype("int64"))[None].split(17, dim=1)
    losses = [model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows]
    return records, sum(losses) / (150 - len(windows)), model.state_dict()


def assert_follows(plain_loop, output_dir, tolerance):
    records, val_loss, weights = plain_loop
    logged = metrics_of(output_dir)
    assert [record.get("skipped", False) for record in logged] == [step == NAN_STEP for step in range(1, 7)]
    for expected, record in zip(records, logged, strict=True):
        if record["step"] != NAN_STEP:
            assert {key: record[key] for key in expected} == pytest.approx(expected, rel=tolerance)
    assert logged[-1]["val_loss"] == pytest.approx(val_loss, rel=tolerance)
    for name, weight in weights_of(output_dir).items():
        assert (weight - weights[name]).norm() <= 3 * tolerance * weights[name].norm(), name


def comparable(output_dir, shards, pretrained, **changes):
    options = {"max_grad_norm": MAX_NORM, "optimizer.lr": 0.01, "optimizer.kwargs.eps": EPS}
    return tiny_config(output_dir, shards, **pretrained, **options, **changes)


@pytest.mark.parametrize(
    ("engine", "size"),
    [
        *((engine, 3) for engine in ("ddp", "fsdp2", "zero2", "zero3")),
        *((engine, 2) for engine in ("zero0", "zero1", "zero3-offload")),
        *((f"{engine}-bf16", 2) for engine in ("ddp", "fsdp2", "zero1", "zero2", "zero3")),
        ("hsdp", 4),
    ],
)
def test_an_engine_follows_the_plain_loop_and_resumes_bit_for_bit(
    ranks, engine, size, plain_loop, pretrained, shards, tmp_path
):
    whole, broken = (comparable(tmp_path / name, shards, pretrained) for name in ("whole", "broken"))
    assert ranks(size).run(train_under, engine, whole, Faults([NAN_STEP])) == [None] * size
    assert_follows(plain_loop, whole.output_dir, 1e-2 if "bf16" in engine else 1e-5)

    endings = ranks(size).run(train_under, engine, broken, Faults([NAN_STEP], signal_after=2))
    assert [type(ending) for ending in endings] == [Interrupted] * size
    assert checkpoint_steps(broken.output_dir) == [3]
    assert ranks(size).run(train_under, engine, broken) == [None] * size
    assert_same_run(whole.output_dir, broken.output_dir)


def test_a_run_goes_on_across_engines_and_numbers_of_ranks(ranks, plain_loop, pretrained, shards, tmp_path):
    for engine, size, steps in [("zero3", 3, 3), ("fsdp2", 2, 4), ("zero2", 2, 5)]:
        config = comparable(tmp_path, shards, pretrained, steps=steps)
        assert ranks(size).run(train_under, engine, config, Faults([NAN_STEP])) == [None] * size
    train(comparable(tmp_path, shards, pretrained))
    assert_follows(plain_loop, tmp_path, 1e-5)


def test_a_stream_goes_on_exactly_on_another_number_of_ranks(ranks, text, tmp_path):
    train(tiny_config(tmp_path / "whole", text))
    for size, steps in [(3, 3), (2, 6)]:  # one file, so fewer files than ranks
        assert ranks(size).run(train_under, "ddp", tiny_config(tmp_path / "broken", text, steps=steps)) == [None] * size
    for expected, record in zip(metrics_of(tmp_path / "whole"), metrics_of(tmp_path / "broken"), strict=True):
        assert record == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_random_weights_are_drawn_as_without_sharding(ranks, engine, shards, tmp_path):
    config = tiny_config(tmp_path, shards, steps=1, optimizer__lr=0, sample_tokens=3)
    assert ranks(2).run(train_under, engine, config) == [None] * 2
    for name, weight in weights_of(tmp_path).items():
        if "norm" in name:
            assert weight.eq(1).all()
        else:
            assert weight.std() == pytest.approx(0.06, rel=0.2)
            assert len(weight.unique(dim=0)) == len(weight), "two shards drew the same numbers"
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokens = torch.from_numpy(take(mixture(shards), 1)[0].tokens).long()
    assert metrics_of(tmp_path)[0]["loss"] == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-6)


def most_weights_held(engine, config):
    """The largest share of the model's weights that this rank held while the model was being built."""
    weights, shares = [], []

    def held(weight):
        local = getattr(weight, "ds_tensor", None) if weight.numel() == 0 else getattr(weight, "_local_tensor", weight)
        return 0 if local is None or local.is_meta else local.numel()

    def count(module, name, weight):
        weights.append((module, name))
        shares.append(sum(held(each) for each in {getattr(owner, name, weight) for owner, name in weights}))

    class Stop(Observer):
        def on_start(self, run, step):
            count(torch.nn.Module(), "none", torch.empty(0))
            self.total = sum(getattr(weight, "ds_numel", weight.numel()) for weight in run.engine.module.parameters())
            raise Interrupted

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        train_under(engine, config, stop := Stop())
    return max(shares) / stop.total


@pytest.mark.parametrize(("engine", "sharded"), [("ddp", False), ("fsdp2", True), ("zero3", True)])
def test_no_rank_builds_the_whole_model(ranks, engine, sharded, shards, tmp_path):
    config = tiny_config(tmp_path, shards, model__config__num_hidden_layers=12)
    assert [share < 0.7 for share in ranks(3).run(most_weights_held, engine, config)] == [sharded] * 3


@pytest.mark.parametrize(
    ("name", "engine", "arguments"),
    [
        ("RefinedSFAdamW", "zero2", {"storage": "lean"}),
        ("AdamW", "zero3", {}),
        ("AdamW", "fsdp2", {}),
        ("Sophia", "zero2", {"rho": 0.01}),
        ("SophiaGPlus", "fsdp2", {}),
        ("StableAdamW", "zero3", {}),
        ("torch.optim.SGD", "zero1", {"momentum": 0.9}),
    ],
)
def test_any_optimizer_trains_saves_and_resumes(ranks, name, engine, arguments, shards, tmp_path):
    options = {"optimizer.name": name, "optimizer.kwargs": arguments, "optimizer.schedule": "cosine", "steps": 12}
    whole, broken = (tiny_config(tmp_path / run, shards, **options, save_every=12) for run in ("whole", "broken"))
    assert ranks(2).run(train_under, engine, whole) == [None] * 2
    ranks(2).run(train_under, engine, broken, Faults(signal_after=4))
    assert checkpoint_steps(broken.output_dir) == [5]
    assert ranks(2).run(train_under, engine, broken) == [None] * 2
    assert_same_run(whole.output_dir, broken.output_dir)
    logged = metrics_of(whole.output_dir)
    assert logged[-1]["val_loss"] < logged[2]["val_loss"]


def test_a_malformed_line_stops_every_rank_with_the_same_message(ranks, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [*documents(100), 7])
    errors = ranks(2).run(train_under, "ddp", tiny_config(tmp_path / "run", file))
    assert [(type(error), str(error)) for error in errors] == [
        (DataError, f"{file}, line 101: expected text, but found int")
    ] * 2


class Freezes(Observer):
    def __init__(self, folder):
        self.folder = folder

    def on_step(self, run, metrics):
        if metrics["step"] == 1:  # only now, so that a slow start does not count
            run.config.timeout_seconds = 2
            os.dup2(os.open(self.folder / f"stderr-{os.environ['RANK']}", os.O_WRONLY | os.O_CREAT), 2)
        if metrics["step"] == 2:
            time.sleep(TIMEOUT)


def test_a_step_that_hangs_ends_the_ranks_and_says_where(ranks, shards, tmp_path):
    with pytest.raises(EOFError):  # the pool finds a rank gone
        ranks(2).run(train_under, "ddp", tiny_config(tmp_path / "run", shards), Freezes(tmp_path))
    last_words = "".join(path.read_text() for path in tmp_path.glob("stderr-*"))
    assert "Timeout (0:00:02)!" in last_words and "in on_step" in last_words


def test_every_rank_finishes_when_the_data_runs_out(ranks, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", documents(20))
    config = tiny_config(tmp_path, file, data__repeat=False, steps=100, validate_every=100)
    assert ranks(2).run(train_under, "zero3", config) == [None] * 2
    last = metrics_of(tmp_path)[-1]
    assert last["step"] == len(take(mixture(file, data__repeat=False))) < 10
    assert "val_loss" in last
    assert checkpoint_steps(tmp_path)[-1] == last["step"]


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, "would not synchronise"),
        ({"ACCELERATE_USE_CPU": "True", "MASTER_ADDR": "127.0.0.1"}, "would not synchronise"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "fsdp_version 2"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, "bf16 or no"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "model.compile"),
    ],
)
def test_a_launch_that_would_go_wrong_in_silence_is_refused(environment, named, shards, tmp_path):
    with mock.patch.dict(os.environ, environment), pytest.raises(ConfigError, match=named):
        train(tiny_config(tmp_path, shards))
