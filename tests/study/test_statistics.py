"""Update statistics under every engine, against whole tensors in one process."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

import sharded_sf
from sharded_sf.optim.attach import engine_of
from sharded_sf.study import statistics
from sharded_sf.study.statistics import UpdateMeter, layer_of
from tests.engines import SHAPES, Setup, slopes, start, two_groups

LAYERS = {
    "root": ["root"],
    "first": ["first.weight", "first.bias"],
    "second": ["second.weight", "second.bias"],
    "third": ["third.weight", "third.scale"],
}
TRAINED = [name for names in LAYERS.values() for name in names]
PARAMETERS = sum(math.prod(SHAPES[name]) for name in TRAINED)
STEPS, HESSIAN_BATCH, TOKENS = 3, 100, 1000
# The optimizer, its options, and the bytes of its state for each parameter.
OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, {"weight_decay": 0.1}, 8),
    "Sophia": ("Sophia", {"weight_decay": 0.1, "tokens_per_step": TOKENS}, 8),
    "Schedule-Free": ("RefinedSFAdamW", {"weight_decay": 0.1, "decoupling_c": 30}, 12),
}


def trained_groups(model):
    """As the trainer makes them, without the frozen weight."""
    return [group | {"params": [p for p in group["params"] if p.requires_grad]} for group in two_groups(model)]


def started(setup, optimizer):
    kind, options, _ = OPTIMIZERS[optimizer]
    run = start(setup, kind, groups=trained_groups, **options)
    if optimizer == "Sophia":
        with sharded_sf.estimating_hessian(run.optimizer):
            run.step(HESSIAN_BATCH)
    return run


def measured(setup, optimizer):
    run, snapshots = started(setup, optimizer), []
    with mock.patch.object(statistics, "CHUNK", 50):
        meter = UpdateMeter(engine_of(run.model, run.optimizer))
    for step in range(1, STEPS + 1):
        snapshots.append(meter.snapshot())
        run.step(step)
    return meter.measure(snapshots), meter.size()


def expected(optimizer):
    run, history = started(Setup("none"), optimizer), []
    for step in range(1, STEPS + 1):
        run.step(step)
        history.append(run.seen())
    wanted = {}
    for suffix, names in {"": TRAINED, **{f"/{layer}": names for layer, names in LAYERS.items()}}.items():
        earlier, before, after = (joined(weights, names) for weights in history[-3:])
        update, previous, norm = after - before, before - earlier, np.linalg.norm
        wanted[f"update_rms{suffix}"] = np.sqrt(np.mean(update**2))
        wanted[f"update_to_weight{suffix}"] = norm(update) / norm(before)
        wanted[f"update_cosine{suffix}"] = update @ previous / norm(update) / norm(previous)
        if optimizer == "Sophia":
            m = sum(0.035 * 0.965 ** (STEPS - t) * joined(slopes(t), names) for t in range(1, STEPS + 1))
            h = 0.01 * joined(slopes(HESSIAN_BATCH), names) ** 2
            wanted[f"clipped_fraction{suffix}"] = np.mean(abs(m) / (0.04 * TOKENS * h + 1e-15) >= 1)
    return wanted


def joined(tensors, names):
    return np.concatenate([tensors[name].double().numpy().ravel() for name in names])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("size", "setup"),
    [
        (3, Setup("ddp")),
        (3, Setup("zero2")),
        (3, Setup("zero3", dtype="bfloat16", zero={"sub_group_size": 100})),
        (3, Setup("fsdp2")),
        (4, Setup("hsdp")),
    ],
    ids=str,
)
def test_statistics_are_those_of_whole_tensors(ranks, size, setup, optimizer):
    wanted = expected(optimizer)
    assert 0.2 < wanted.get("clipped_fraction", 0.5) < 0.8
    for found, sizes in ranks(size).run(measured, setup, optimizer):
        # One element of padding among the 874 would move the RMS by 6e-4.
        assert found == pytest.approx(wanted, rel=1e-5)
        assert sizes == {"parameters": PARAMETERS, "state_bytes": PARAMETERS * OPTIMIZERS[optimizer][2]}


def test_a_step_that_moves_nothing_has_no_cosine():
    run = start(Setup("none"), torch.optim.AdamW)
    meter = UpdateMeter(engine_of(run.model, run.optimizer))
    first = meter.snapshot()
    run.step(1)
    found = meter.measure([first, meter.snapshot()])
    assert found["update_rms"] == 0
    assert "update_cosine" not in found


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("model.layers.11.mlp.experts.3.weight", "model.layers.11"),
        ("model.embed_tokens.weight", "model.embed_tokens"),
        ("gpt2.ln_1.weight", "gpt2.ln_1"),
        ("0.linear.bias", "0"),
        ("scale", "scale"),
    ],
)
def test_layers(name, layer):
    assert layer_of(name) == layer
