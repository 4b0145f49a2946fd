"""torch's own tools: distributed checkpoints, loss scaling, compilation and activation checkpointing."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import sharded_sf
from tests.checkpoint.runs import OPTIONS, assert_close, assert_same_run, everything, train
from tests.engines import SHAPES, Setup, slopes, start
from tests.format.samples import assert_same_bits
from tests.stacks import language
from tests.stacks.test_fsdp import one_group

# torch itself loads neither a tie inside one module under DDP, nor a weight with fewer rows than ranks under FSDP1.
MODEL = {"shapes": {name: shape for name, shape in SHAPES.items() if shape[0] > 3}, "ties": {}, "groups": one_group}


def save(folder, run):
    model, optimizer = get_state_dict(run.model, run.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def load(folder, run):
    model, optimizer = get_state_dict(run.model, run.optimizer)
    state = {"model": model, "optimizer": optimizer}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(run.model, run.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def at_x(run):
    with sharded_sf.averaged(run.optimizer):
        return run.seen()


def first_leg(folder, engine, storage):
    """Saves before the first step, at y and at x. Returns x after five steps."""
    new = functools.partial(start, Setup(engine), storage=storage, **MODEL, **OPTIONS)
    run = new(attach=False)
    save(folder / "0", run)
    sharded_sf.attach(run.model, run.optimizer)
    save(folder / "y", train(run, 1, 3))
    with sharded_sf.averaged(run.optimizer):
        save(folder / "x", run)
    expected = everything(train(new(), 1, 5))
    assert_same_run(train(run, 4, 5), expected)

    for name, step in ("0", 1), ("y", 4), ("x", 4):
        resumed = new(seed=1, attach=name == "y")
        resumed.seen()
        load(folder / name, resumed)
        sharded_sf.attach(resumed.model, resumed.optimizer).train()
        assert_same_bits(at_x(train(resumed, step, 5)), at_x(run))
        assert_same_bits(resumed.seen(), run.seen())
    return at_x(run)


def second_leg(folder, engine, storage):
    run = start(Setup(engine), storage=storage, seed=1, **MODEL)
    load(folder / "x", run)
    run.optimizer.train()
    return at_x(train(run, 4, 5))


@pytest.mark.parametrize(
    ("engine", "storage", "size", "then"),
    [
        ("ddp", "lean", 2, "fsdp2"),
        ("fsdp2", "full", 3, "fsdp2"),
        ("fsdp2", "compact", 2, "fsdp2"),
        ("fsdp2-tp", "lean", 4, "fsdp2"),
        ("fsdp1", "compact", 3, "fsdp1"),
        ("fsdp1-flat", "full", 2, "fsdp1-flat"),
    ],
)
def test_distributed_checkpoints(ranks, tmp_path, engine, storage, size, then):
    expected = ranks(size).run(first_leg, tmp_path, engine, storage)[0]
    moved = ranks(3 if size == 2 else 2).run(second_leg, tmp_path, then, storage)[0]
    # Compact storage's rounding depends on how the weights are cut.
    assert_close(moved, expected, 3e-4 if storage == "compact" else 1e-6)


@pytest.mark.parametrize("storage", ["full", "lean", "compact"])
def test_a_step_that_the_scaler_skips_changes_nothing(storage):
    scaled, plain = (start(Setup("none"), storage=storage, **OPTIONS) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    def step(gradients):
        scaler.scale(scaled.model(gradients)).backward()
        scaler.step(scaled.optimizer)
        scaler.update()
        scaled.optimizer.zero_grad()

    for number in 1, 2, 3:
        before = copy.deepcopy(everything(scaled))
        step(slopes(number) | {"root": torch.full((13,), torch.inf)})
        assert_same_run(scaled, before)
        step(slopes(number))
    assert scaler.get_scale() == 128
    assert_same_run(scaled, everything(train(plain, 1, 3)))


def trains_wrapped(folder, wrapping, storage):
    """Returns the model that is exported after an evaluation in mid-run, and the losses seen at x."""
    model = language.tiny_model()
    if "checkpointed" in wrapping:
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    if "fsdp2" in wrapping:
        for module in [*model.model.layers, model]:
            fully_shard(module)
    if "compiled" in wrapping:
        model = torch.compile(model, backend="aot_eager")
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), 0.01, storage=storage, **language.OPTIONS)
    sharded_sf.attach(model, optimizer)
    losses = {}
    for step in 1, 2, 3, 4:
        model(language.batch(step), labels=language.batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with sharded_sf.averaged(optimizer):  # with gradients on, so that the same graph serves
            losses[step] = model(language.batch(1), labels=language.batch(1)).loss.item() if step > 2 else None
    sharded_sf.save_checkpoint(folder / "run", model, optimizer)
    return losses


@pytest.mark.parametrize(("wrapping", "storage"), [("compiled", "lean"), ("checkpointed fsdp2", "full")])
def test_wrapped_models_compute_with_x_and_keep_their_names(ranks, tmp_path, wrapping, storage):
    arguments = tmp_path, wrapping, storage
    losses = ranks(2).run(trains_wrapped, *arguments)[0] if "fsdp2" in wrapping else trains_wrapped(*arguments)
    points = language.reference((0.01,) * 4, clip=0)
    for step in 3, 4:
        assert losses[step] == pytest.approx(language.loss_at(points[step]["x"], language.sequences(4)), abs=1e-4)
    sharded_sf.export_model(tmp_path / "run", tmp_path / "model")
    language.assert_is_x(language.saved_weights(tmp_path / "model"), points[4])
