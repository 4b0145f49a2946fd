"""FSDP1, hybrid sharding, CPU offload and tensor parallelism keep the contract, and share our checkpoints."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import sharded_sf
from tests.checkpoint.runs import OPTIONS, assert_close, train
from tests.checkpoint.test_resume import resumes_exactly
from tests.engines import Probe, Setup, start
from tests.format.samples import read_plainly
from tests.test_contract import MUON, OTHERS, SCHEDULE_FREE, assert_same, check, on_ranks

# The setup, the storage, the ranks, and how many of them hold each shard.
CASES = [
    (Setup("fsdp1", clip=2.0, accumulation=2), "full", 3, 1),
    (Setup("fsdp1", "bfloat16"), "lean", 2, 1),
    (Setup("fsdp1-flat", clip=2.0), "compact", 3, 1),
    (Setup("fsdp1-flat", "bfloat16", accumulation=2), "full", 2, 1),
    (Setup("fsdp1-grad-op"), "compact", 2, 1),
    (Setup("fsdp1-no-shard"), "lean", 2, 2),
    (Setup("fsdp2-offload", accumulation=2), "lean", 3, 1),
    (Setup("hsdp", clip=2.0), "compact", 4, 2),
    (Setup("hsdp1"), "lean", 4, 2),
    (Setup("fsdp2-tp"), "full", 4, None),
    (Setup("fsdp2-tp", "bfloat16"), "compact", 4, None),
]


def check_engine(pool, setup, kind, options, copies):
    if copies:
        return check(pool, setup, kind, options, copies)
    results = on_ranks(pool, setup, kind, options)
    # 722 elements are cut four ways, and the other 152 two ways.
    assert sum(held for held, _ in results) == 722 + 2 * 152
    for _, seen in results:
        assert_same(seen, results[0][1])


@pytest.mark.parametrize(("setup", "storage", "size", "copies"), CASES, ids=str)
def test_schedule_free(ranks, setup, storage, size, copies):
    check_engine(ranks(size), setup, "RefinedSFAdamW", {**SCHEDULE_FREE, "storage": storage}, copies)


@pytest.mark.parametrize(("setup", "storage", "size", "copies"), CASES, ids=str)
def test_muon(ranks, setup, storage, size, copies):
    check_engine(ranks(size), setup, "RefinedSFMuon", {**MUON, "storage": storage}, copies)


@pytest.mark.parametrize(
    ("engine", "kind", "size", "copies"),
    [
        ("fsdp1", "StableAdamW", 3, 1),
        ("fsdp1-flat", "StableAdamW", 2, 1),
        ("hsdp1", "StableAdamW", 4, 2),
        ("fsdp2-tp", "StableAdamW", 4, None),
        ("fsdp1", "Sophia", 2, 1),
    ],
)
def test_other_rules(ranks, engine, kind, size, copies):
    """StableAdamW takes a mean over each whole tensor, so a piece that is missed or counted twice shows."""
    check_engine(ranks(size), Setup(engine), kind, OTHERS[kind], copies)


@pytest.mark.parametrize("number", range(len(CASES)), ids=lambda number: str(CASES[number][0]))
def test_the_same_layout_continues_bit_for_bit(ranks, tmp_path, number):
    setup, storage, size, _ = CASES[number]
    case = {"modes": (number % 2 == 0, number % 4 < 2), "whole": number % 3 == 0}
    ranks(size).run(resumes_exactly, tmp_path, setup, storage=storage, **case, **OPTIONS)


def test_adamw_has_no_state_for_empty_views(ranks, tmp_path):
    ranks(3).run(leg, tmp_path, 0, Setup("fsdp1"), torch.optim.AdamW, {})
    ranks(2).run(leg, tmp_path, 1, Setup("fsdp1"), torch.optim.AdamW, {})
    assert_unbroken(tmp_path, 2, torch.optim.AdamW, {})


def one_group(model):
    return [{"params": [param for param in model.parameters() if param.requires_grad]}]


def leg(folder, number, setup, kind, options):
    run = start(setup, kind, seed=number, groups=one_group, **options)
    if number:
        sharded_sf.load_checkpoint(folder / str(number - 1), run.model, run.optimizer)
    train(run, 2 * number + 1, 2 * number + 2)
    sharded_sf.save_checkpoint(folder / str(number), run.model, run.optimizer)


def assert_unbroken(folder, legs, kind, options):
    unbroken = train(start(Setup("none"), kind, groups=one_group, **options), 1, 2 * legs)
    sharded_sf.save_checkpoint(folder / "unbroken", unbroken.model, unbroken.optimizer)
    assert_close(read_plainly(folder / str(legs - 1)), read_plainly(folder / "unbroken"))


def test_each_engine_continues_the_last(ranks, tmp_path):
    legs = [("fsdp1-flat", 3), ("fsdp2-tp", 4), ("fsdp1", 3), ("hsdp", 4), ("fsdp2-offload", 2), ("hsdp1", 4)]
    for number, (engine, size) in enumerate([*legs, ("fsdp1-flat", 2)]):
        ranks(size).run(leg, tmp_path, number, Setup(engine), "RefinedSFAdamW", OPTIONS)
    assert_unbroken(tmp_path, len(legs) + 1, "RefinedSFAdamW", OPTIONS)


def refuses():
    for engine in "fsdp1", "fsdp1-flat":
        run = train(start(Setup(engine), attach=False), 1, 1)
        summoned = fsdp.FullyShardedDataParallel.summon_full_params(run.model)
        with summoned, pytest.raises(RuntimeError, match="inside summon_full_params"):
            run.module.state_dict()
        with pytest.raises(ValueError, match="pass the model that FSDP returned"):
            sharded_sf.attach(run.module, run.optimizer)

    model, cpu = Probe({"weight": (3, 4)}, {}), torch.device("cpu")
    too_early = sharded_sf.RefinedSFAdamW(model.parameters())
    with pytest.raises(ValueError, match="after FSDP has sharded it"):
        sharded_sf.attach(fsdp.FullyShardedDataParallel(model, device_id=cpu), too_early)

    model = fsdp.FullyShardedDataParallel(nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), device_id=cpu)
    with pytest.raises(NotImplementedError, match="weight is not contiguous"):
        sharded_sf.attach(model, sharded_sf.RefinedSFAdamW(model.parameters()))


def test_fsdp1_set_up_wrongly_is_refused(ranks):
    ranks(2).run(refuses)
