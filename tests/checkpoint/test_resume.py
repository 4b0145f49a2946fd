"""A run continues from its checkpoint: on the same layout bit for bit, and on any other from the same state."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import sharded_sf
from sharded_sf import load_checkpoint, save_checkpoint
from sharded_sf.optim.attach import engine_of
from tests.checkpoint.runs import (
    OPTIONS,
    assert_close,
    assert_same_run,
    bare,
    everything,
    on_one_rank,
    one_group,
    train,
    whole_state,
)
from tests.engines import Setup, start, two_groups
from tests.format.samples import assert_same_bits, read_plainly

FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}
SETUPS = [
    Setup("ddp"),
    Setup("ddp", "bfloat16", accelerate=True),
    Setup("fsdp2"),
    Setup("fsdp2", "bfloat16"),
    Setup("zero0"),
    Setup("zero0", "float16"),
    Setup("zero1", "bfloat16", config=FP32_ACCUMULATION),
    Setup("zero1", "float16"),
    Setup("zero2", zero={"round_robin_gradients": True}),
    Setup("zero2", "bfloat16", accelerate=True, zero={"offload_optimizer": {"device": "cpu"}}),
    Setup("zero3", zero={"sub_group_size": 20}),
    Setup("zero3", "bfloat16", accelerate=True),
    Setup("zero3", "bfloat16", zero={"zero_hpz_partition_size": 2}),
]
STORAGES = ("full", "lean", "compact")


def resumes_exactly(folder, setup, kind="RefinedSFAdamW", *, saved_at=3, modes=(True, True), whole=False, **options):
    unbroken, resumed = train(start(setup, kind, **options), 1, saved_at), start(setup, kind, seed=1, **options)
    train(resumed, 11, 11 if whole else 10).seen()  # state to overwrite, or none; and caches of the old weights
    for group in bare(resumed).param_groups:
        group["lr"] = 0.5
    for run, training in zip((unbroken, resumed), modes, strict=True):
        if not training:
            run.bare.eval()
    save_checkpoint(folder / "a", unbroken.model, unbroken.optimizer, extra={"step": saved_at})
    counters = engine_of(unbroken.model, unbroken.optimizer).counters()
    if whole:
        on_one_rank(sharded_sf.consolidate_checkpoint, folder / "a", folder / "b")
    assert load_checkpoint(folder / "ab"[whole], resumed.model, resumed.optimizer) == {"step": saved_at}
    assert engine_of(resumed.model, resumed.optimizer).counters() == counters
    if kind == "RefinedSFAdamW":
        assert resumed.bare.training == modes[1]
        unbroken.bare.train() if modes[1] else unbroken.bare.eval()
    assert_same_bits(resumed.seen(), unbroken.seen())
    if kind == "RefinedSFAdamW":
        unbroken.bare.train(), resumed.bare.train()
    assert_same_run(train(resumed, saved_at + 1, 7), everything(train(unbroken, saved_at + 1, 7)))


@pytest.mark.parametrize(("number", "setup"), list(enumerate(SETUPS)), ids=str)
def test_the_same_layout_continues_bit_for_bit(ranks, tmp_path, number, setup):
    for turn, storage in enumerate(STORAGES, number):
        case = {"saved_at": 0 if turn % 5 == 0 else 3, "modes": (turn % 2 == 0, turn % 4 < 2), "whole": turn % 3 == 0}
        ranks(2).run(resumes_exactly, tmp_path / storage, setup, storage=storage, **case, **OPTIONS)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_one_process(tmp_path, storage, dtype, modes):
    options = {"storage": storage, "inner_momentum": 0.5, **OPTIONS}
    resumes_exactly(tmp_path, Setup("none", dtype), modes=modes, whole=modes[0], **options)


class WideMomentum(torch.optim.Optimizer):
    """Keeps fp32 state whatever the weights are, which torch's own loader would cast down."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                momentum = self.state[param].setdefault("momentum", torch.zeros(param.shape))
                param -= group["lr"] * momentum.lerp_(param.grad.float(), 0.1)


@pytest.mark.parametrize(
    ("setup", "kind", "options"),
    [
        (Setup("ddp"), torch.optim.AdamW, {"fused": True}),
        (Setup("ddp"), torch.optim.SGD, {"momentum": 0.9}),
        (Setup("ddp", "bfloat16"), "StableAdamW", {}),
        (Setup("ddp", "bfloat16"), WideMomentum, {}),
        (Setup("fsdp2"), torch.optim.NAdam, {}),
        (Setup("zero2", "bfloat16"), torch.optim.AdamW, {}),
        (Setup("zero3"), torch.optim.AdamW, {"amsgrad": True}),
        (Setup("zero3", "bfloat16"), "SophiaGPlus", {"tokens_per_step": 100}),
    ],
    ids=str,
)
def test_other_optimizers(ranks, tmp_path, setup, kind, options):
    ranks(2).run(resumes_exactly, tmp_path, setup, kind, whole=setup.dtype == "float32", **options)


def reversed_groups(model):
    return [group | {"params": group["params"][::-1]} for group in two_groups(model)[::-1]]


def random_shapes(rng):
    shapes = {"root": (1,), "a.bias": (7,), "a.weight": (13,), "a.frozen": (2, 2)}
    for number in range(rng.randrange(2, 5)):
        shape = tuple(rng.randrange(1, 12) for _ in range(rng.randrange(1, 4)))
        shapes[f"c{number}.{rng.choice(['weight', 'bias'])}"] = shape
    return {"shapes": shapes, "ties": {"a.again": "a.weight"}}


def one_leg(folder, leg, setup, kind, options):
    """Load the last leg's checkpoint, and find its very bits in the optimizer; train on, and save."""
    run = start(setup, kind, seed=leg, groups=reversed_groups if leg % 2 else two_groups, **options)
    if leg:
        load_checkpoint(folder / str(leg - 1), run.model, run.optimizer)
        assert_holds(run, folder / str(leg - 1))
    save_checkpoint(folder / str(leg), train(run, 2 * leg + 1, 2 * leg + 2).model, run.optimizer)
    assert_holds(run, folder / str(leg))


def assert_holds(run, folder):
    saved, state = read_plainly(folder), whole_state(run)
    slots = [key for key in saved if key[1] not in ("weight", "y")]
    assert len(slots) >= 10
    assert_same_bits({key: state[key] for key in slots}, {key: saved[key] for key in slots})


@pytest.mark.parametrize("seed", range(8))
def test_any_engine_continues_any_other(ranks, tmp_path, seed):
    rng = random.Random(seed)
    kind, options = (torch.optim.AdamW, {}) if seed == 7 else ("RefinedSFAdamW", dict(OPTIONS))
    options |= random_shapes(rng) | ({"storage": "lean"} if seed == 6 else {})
    engines = rng.sample(["ddp", "fsdp2", "zero0", "zero1", "zero2", "zero3"], 3)
    for leg, (size, engine) in enumerate(zip([3, 2, rng.choice([2, 3])], engines, strict=True)):
        ranks(size).run(one_leg, tmp_path, leg, Setup(engine), kind, options)
        sharded_sf.verify_checkpoint(tmp_path / str(leg))
    one_leg(tmp_path, 3, Setup("none"), kind, options)
    unbroken = train(start(Setup("none"), kind, **options), 1, 8)
    save_checkpoint(tmp_path / "unbroken", unbroken.model, unbroken.optimizer)
    assert_close(read_plainly(tmp_path / "3"), read_plainly(tmp_path / "unbroken"))


@pytest.mark.parametrize("saved", STORAGES)
@pytest.mark.parametrize("loaded", STORAGES)
def test_any_storage_loads_any_other_and_exports_x(tmp_path, saved, loaded):
    first = train(start(Setup("none"), storage=saved, **OPTIONS), 1, 12)
    save_checkpoint(tmp_path / "a", first.model, first.optimizer)
    sharded_sf.export_model(tmp_path / "a", tmp_path / "x")
    second, third = start(Setup("none"), storage=loaded, seed=1), train(start(Setup("none"), seed=2, **OPTIONS), 1, 2)
    load_checkpoint(tmp_path / "a", second.model, second.optimizer)
    assert second.bare.param_groups[0]["storage"] == loaded
    sharded_sf.load_weights(tmp_path / "x", third.model, third.optimizer)
    with sharded_sf.averaged(first.bare), sharded_sf.averaged(second.bare):
        assert_same_bits(third.seen(), first.seen())
        assert_close(second.seen(), first.seen())
    # v in bf16 is off by up to 2⁻⁸, and so a step of about lr = 0.02 by half that.
    assert_close(
        train(second, 13, 13).seen(), train(first, 13, 13).seen(), 1e-4 if "compact" in (saved, loaded) else 1e-6
    )


def starts_afresh(folder, setup, source):
    run = train(start(setup, seed=5, **OPTIONS), 1, 2)
    sharded_sf.load_weights(folder / source, run.model, run.optimizer)
    assert_same_run(train(run, 1, 3), everything(train(start(setup, **OPTIONS), 1, 3)))


@pytest.mark.parametrize(("engine", "source"), [("zero3", "saved"), ("fsdp2", "model"), ("zero2", "model")])
def test_load_weights_equals_a_new_run_from_those_weights(ranks, tmp_path, engine, source):
    origin = start(Setup("none"), lr=0.0, groups=one_group)
    save_checkpoint(tmp_path / "saved", train(origin, 1, 2).model, origin.optimizer)
    sharded_sf.export_model(tmp_path / "saved", tmp_path / "model", max_shard_size=500)
    ranks(2).run(starts_afresh, tmp_path, Setup(engine), source)


def large_run(dim, seed):
    """One weight of many chunks and jobs, cut along `dim`."""
    whole = torch.randn(1201, 1000, 2, generator=torch.Generator().manual_seed(seed))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = torch.nn.ParameterDict({"w": distribute_tensor(whole, mesh, [Shard(dim)])})
    optimizer = sharded_sf.attach(model, sharded_sf.RefinedSFAdamW(model.parameters(), decoupling_c=None))
    for _ in range(2):
        model["w"].grad = model["w"].detach().cos()
        optimizer.step()
    return model, optimizer


def changes_the_cut(folder):
    def slots(model, optimizer):
        return {("w", slot): optimizer.state[model["w"]][slot].full_tensor() for slot in "zxv"}

    run = large_run(1, seed=0)
    expected = slots(*run)
    for dim in (0, 2, 1):  # three ranks leave one with nothing of dimension 2
        save_checkpoint(folder, *run, blocking=dim == 1).wait()
        load_checkpoint(folder, *(run := large_run(dim, seed=1)))
        assert_same_bits(slots(*run), expected)
    assert_same_bits(read_plainly(folder), expected)


def test_large_boxes_cut_along_any_dimension(ranks, tmp_path):
    ranks(3).run(changes_the_cut, tmp_path / "a")
    sharded_sf.consolidate_checkpoint(tmp_path / "a", tmp_path / "b")
    assert_same_bits(read_plainly(tmp_path / "b"), read_plainly(tmp_path / "a"))


def own_state(rank):
    return {
        "torch": torch.Generator().manual_seed(rank).get_state(),
        "python": random.Random(rank).getstate(),
        "numpy": np.random.RandomState(rank).get_state(),
        "other": {3: b"\xff", "@tuple": [np.float32(0.1), torch.tensor(0.5).bfloat16(), torch.ones(0, 2), 2**100]},
    }


def keeps_rank_state(folder):
    run, rank = start(Setup("ddp")), dist.get_rank()
    files = {"notes.txt": f"rank {rank}".encode()}
    save_checkpoint(folder / "a", run.model, run.optimizer, {"rank": rank}, rank_state=own_state(rank), files=files)
    on_one_rank(sharded_sf.consolidate_checkpoint, folder / "a", folder / "b")
    on_one_rank(sharded_sf.shard_checkpoint, folder / "b", folder / "c", 5)
    for name in "abc":
        assert load_checkpoint(folder / name, run.model, run.optimizer) == {"rank": 0}
        state = sharded_sf.load_rank_state(folder / name)
        assert repr(state) == repr(own_state(rank)) and torch.equal(state["torch"], own_state(rank)["torch"])


def test_each_rank_keeps_its_own_state(ranks, tmp_path):
    ranks(2).run(keeps_rank_state, tmp_path)
    assert sharded_sf.load_rank_state(tmp_path / "a") is None  # this is one process, and two saved
    assert sharded_sf.load_rank_state(tmp_path / "a", rank=1)["python"] == random.Random(1).getstate()
    sharded_sf.export_model(tmp_path / "c", tmp_path / "x")
    assert (tmp_path / "x/notes.txt").read_text() == "rank 0"


def saves_large_replicas(folder):
    run = train(start(Setup("ddp"), shapes={"a.weight": (600, 500), "bias": (5,)}, ties={}), 1, 1)
    run.module.statistics += dist.get_rank() * 100
    save_checkpoint(folder, run.model, run.optimizer)


def test_replicas_share_the_writing(ranks, tmp_path):
    ranks(3).run(saves_large_replicas, tmp_path)
    sizes = [file.size for file in sharded_sf.verify_checkpoint(tmp_path).files.values()]
    assert len(sizes) == 3 and all(abs(size - 12 * 100_000) < 5000 for size in sizes)
    assert read_plainly(tmp_path)["statistics", "weight"].max() < 100  # rank 0's
