"""What every optimizer promises under every engine, on real ranks, against the float64 equations."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import sharded_sf
from sharded_sf.optim.entries import local
from sharded_sf.optim.matrices import exchange, plan, polar
from tests import own_saves
from tests.engines import SHAPES, Probe, Setup, clipped, slopes, start
from tests.reference import REFERENCES

STEPS, SAVED_AT = 20, 17
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}
BF16_MASTERS = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}}
DTYPES = ("float32", "bfloat16", "float16")

SETUPS = [
    Setup("none"),
    Setup("ddp", clip=2.0, accumulation=2),
    Setup("ddp", "bfloat16"),
    Setup("ddp", accelerate=True, accumulation=2),
    Setup("fsdp2", clip=2.0, accumulation=2),
    Setup("fsdp2", "bfloat16"),
    *(Setup(f"zero{stage}", dtype, clip=2.0) for stage in range(4) for dtype in DTYPES),
    *(Setup(f"zero{stage}", dtype, clip=2.0, fused=False) for stage in (1, 2, 3) for dtype in DTYPES),
    *(Setup(f"zero{stage}", DTYPES[stage % 3], accelerate=True, accumulation=2) for stage in range(4)),
    *(Setup(f"zero{stage}", "bfloat16", clip=2.0, zero=OFFLOAD) for stage in (1, 2, 3)),
    *(Setup(f"zero{stage}", "bfloat16", config=BF16_MASTERS) for stage in (2, 3)),
    *(Setup(f"zero{stage}", "bfloat16", accumulation=2, config=FP32_ACCUMULATION) for stage in (1, 2, 3)),
    Setup("zero0", "float16", accelerate=True, accumulation=2, clip=2.0),
    Setup("zero1", "bfloat16", accelerate=True, clip=2.0, config=FP32_ACCUMULATION),
    Setup("zero2", accelerate=True, zero=OFFLOAD),
    Setup("zero2", accumulation=2, zero={"round_robin_gradients": True}),
    Setup("zero2", "bfloat16", zero={"parameter_alignment": True, "contiguous_gradients": False}),
    Setup("zero3", accelerate=True, zero={**OFFLOAD, "offload_param": {"device": "cpu"}}),
    Setup("zero3", accumulation=2, clip=2.0, zero={"sub_group_size": 20}),
    Setup("zero3", zero={"sub_group_size": 20}, fused=False),
    Setup("zero3", "bfloat16", zero={"zero_hpz_partition_size": "ranks"}),
]
SHARDED = [
    Setup("fsdp2", clip=2.0),
    Setup("zero0", "bfloat16", clip=2.0),
    Setup("zero1", "bfloat16", config=FP32_ACCUMULATION),
    Setup("zero2", "float16", clip=2.0),
    Setup("zero2", clip=2.0, fused=False, accelerate=True, accumulation=2),
    Setup("zero3", "bfloat16", clip=2.0, zero={"sub_group_size": 20}),
    Setup("zero3", zero={"sub_group_size": 20, **OFFLOAD}),
]
SCHEDULE_FREE = {"weight_decay": 0.1, "warmup_steps": 3, "decoupling_c": 40.0}
MATRICES = {"first.weight": (37, 11), "second.weight": (7, 5, 9), "third.weight": (2, 64)}
MUON = {"weight_decay": 0.1, "warmup_steps": 3, "decoupling_c": 2.0}
OTHERS = {
    "Muon": {"weight_decay": 0.1},
    "Sophia": {"weight_decay": 0.1, "tokens_per_step": 20_000},
    "SophiaGPlus": {"weight_decay": 0.1, "tokens_per_step": 20_000},
    "StableAdamW": {"weight_decay": 0.1},
    "RefinedSFAdamW": {
        **SCHEDULE_FREE,
        "inner_momentum": 0.5,
        "r": 1.0,
        "weight_lr_power": 1.0,
        "weight_decay_at": "z",
    },
}


def assert_shows(weights, references, point, slack):
    for name, reference in references.items():
        weight, expected = weights[name].cpu(), getattr(reference, point)
        one_rounding = torch.finfo(weight.dtype).eps * expected.abs() if weight.element_size() == 2 else 0
        error = (weight.double() - expected).abs() - one_rounding
        assert error.max() <= slack, f"{name} is {error.max():.2g} from {point}"


def keeps_contract(folder, setup, kind, options):
    """One run only has its constructor swapped, and looks in every way. The other is attached, and never looks."""
    if setup.zero.get("zero_hpz_partition_size"):
        setup.zero["zero_hpz_partition_size"] = dist.get_world_size()
    # Compact storage keeps v in 8 bits of precision, and 20 steps move a weight by up to 0.4.
    slack = 3e-3 if options.get("storage") == "compact" else 1e-5
    stacks = MATRICES if kind.endswith("Muon") else {}
    references = {name: REFERENCES[kind](weight, stacks.get(name)) for name, weight in Probe().named_parameters()}
    is_averaged = kind.startswith("RefinedSF")
    is_sophia = kind.startswith("Sophia")  # whose first estimate comes before any forward pass
    looking, undisturbed = start(setup, kind, attach=is_sophia, **options), start(setup, kind, **options)
    groups = undisturbed.bare.param_groups
    for step in range(1, STEPS + 1):
        if is_sophia and step % 10 == 1:
            for run in looking, undisturbed:
                with sharded_sf.estimating_hessian(run.optimizer):
                    run.step(100 + step)
            for name, gradient in slopes(100 + step).items():
                references[name].estimate(gradient, **groups[0])
        looking.step(step, after_backward=looking.validate if step == 12 and is_averaged else lambda: None)
        undisturbed.step(step)
        assert_shows(looking.trained_at, references, "y", slack)
        for name, gradient in clipped(slopes(step), setup.clip).items():
            if "frozen" not in name:
                references[name].step(gradient, **groups[0 if "weight" in name else -1])
        if step in (1, 7):
            with sharded_sf.averaged(looking.optimizer):
                assert_shows(looking.seen(), references, "x", slack)
            assert_shows(looking.seen(), references, "y", slack)
        elif step == 9:
            assert_shows(looking.validate(), references, "x", slack)
        elif step == 15 and (saved := own_saves.save_model(looking, folder)):
            assert_shows(saved, references, "x", slack)
        elif step == SAVED_AT:
            own_saves.save_run(looking, folder)

    runs = [looking]
    if is_averaged:
        assert (references["root"].x - references["root"].y).abs().max() > 1e-3, "x and y must be told apart"
        runs.append(resumed := start(setup, kind, attach=False, seed=1, **options))
        own_saves.load_run(resumed, folder)
        for step in range(SAVED_AT + 1, STEPS + 1):
            resumed.step(step)
    for run in runs:
        assert_same(run.seen(), undisturbed.seen())
        for ours, theirs in zip(*map(stepped_states, (run, undisturbed)), strict=True):
            assert_same(ours, theirs)
    slot = "h" if is_sophia else "m" if kind == "Muon" else "v"
    return sum(local(state[slot]).numel() for state in looking.bare.state.values()), looking.seen()


def stepped_states(run):
    return [run.bare.state[shard.tensor] for shard in run.bare.engine.shards() if shard.tensor.requires_grad]


def on_ranks(pool, setup, kind, options):
    with tempfile.TemporaryDirectory() as folder:
        return pool.run(in_fp32, keeps_contract, Path(folder), setup, kind, options)


def in_fp32(function, *args, **kwargs):
    """Muon's bf16 arithmetic would hide small faults. Tiny buckets give the exchange several rounds."""
    with (
        patch.object(polar, "working_dtype", lambda device: torch.float32),
        patch.object(exchange, "WIRE_DTYPE", torch.float32),
        patch.object(plan, "BUCKET", 200),
    ):
        return function(*args, **kwargs)


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name, value in first.items():
        same = torch.equal(local(value), local(second[name])) if torch.is_tensor(value) else value == second[name]
        assert same, f"{name} differs"


def check(pool, setup, kind, options, copies=1):
    """`copies` says how many ranks hold each shard."""
    results = on_ranks(pool, setup, kind, options)
    whole = sum(torch.Size(shape).numel() for name, shape in SHAPES.items() if "frozen" not in name)
    held = [count for count, _ in results]
    if setup.engine in ("none", "ddp", "zero0"):
        assert held == [whole] * pool.size
    else:  # ZeRO pads, and FSDP cuts whole rows
        assert whole <= sum(held) / copies <= 1.03 * whole
        assert max(held) / copies <= 1.25 * whole / pool.size
    for _, seen in results:
        assert_same(seen, results[0][1])


# Each setup meets each storage, and both numbers of ranks.
CASES = [
    (setup, storage, 2 + (i + j) % 2)
    for i, setup in enumerate(SETUPS)
    for j, storage in enumerate(("full", "lean", "compact"))
]


@pytest.mark.parametrize(("setup", "storage", "size"), CASES, ids=str)
def test_schedule_free(ranks, setup, storage, size):
    check(ranks(size), setup, "RefinedSFAdamW", {**SCHEDULE_FREE, "storage": storage})


@pytest.mark.parametrize("setup", SHARDED, ids=str)
@pytest.mark.parametrize("kind", OTHERS)
def test_other_rules(ranks, kind, setup):
    check(ranks(2 + SHARDED.index(setup) % 2), setup, kind, OTHERS[kind])


@pytest.mark.parametrize(("setup", "storage", "size"), [CASES[3 * i + i % 3] for i in range(len(SETUPS))], ids=str)
def test_muon(ranks, setup, storage, size):
    check(ranks(size), setup, "RefinedSFMuon", {**MUON, "storage": storage})
