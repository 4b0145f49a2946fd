"""Muon's state across engines and numbers of ranks, and runs that change their method."""

import pytest
import torch

import sharded_sf
from tests.checkpoint.runs import assert_close, one_group, train
from tests.engines import SHAPES, Setup, slopes, start
from tests.format.samples import assert_same_bits
from tests.reference import Muon, ScheduleFree
from tests.stacks import test_dcp
from tests.stacks.test_fsdp import assert_unbroken, leg
from tests.test_contract import MATRICES, MUON, in_fp32


@pytest.mark.parametrize(
    ("kind", "options"), [("RefinedSFMuon", MUON), ("RefinedSFMuon", MUON | {"storage": "lean"}), ("Muon", {})]
)
def test_each_engine_continues_the_last(ranks, tmp_path, kind, options):
    legs = [("zero2", 3), ("fsdp2-tp", 4), ("zero3", 2), ("fsdp1-flat", 3), ("ddp", 2), ("zero1", 2)]
    for number, (engine, size) in enumerate(legs):
        ranks(size).run(in_fp32, leg, tmp_path, number, Setup(engine), kind, options)
    in_fp32(assert_unbroken, tmp_path, len(legs), kind, options)
    slots = {
        name: set(info.slots) - set("zxyd") - {"weight"}
        for name, info in sharded_sf.read_manifest(tmp_path / "5").tensors.items()
    }
    assert slots["first.weight"] == {"momentum"} and slots["root"] == {"m", "v"}


def resumes(folder, setup, storage):
    unbroken, resumed = (start(setup, "RefinedSFMuon", seed=seed, storage=storage, **MUON) for seed in (0, 1))
    train(unbroken, 1, 3), train(resumed, 7, 7)
    sharded_sf.save_checkpoint(folder, unbroken.model, unbroken.optimizer)
    sharded_sf.load_checkpoint(folder, resumed.model, resumed.optimizer)
    assert_same_bits(train(resumed, 4, 6).validate(), train(unbroken, 4, 6).validate())


@pytest.mark.parametrize(
    ("engine", "storage"), [("zero2", "compact"), ("zero3", "lean"), ("fsdp1", "full"), ("fsdp2", "compact")]
)
def test_the_same_layout_continues_bit_for_bit(ranks, tmp_path, engine, storage):
    ranks(2).run(resumes, tmp_path, Setup(engine, "bfloat16"), storage)


@pytest.mark.parametrize(
    ("name", "storage"), list(zip(test_dcp.DCP_OPTIONS, ("compact", "lean", "compact", "full"), strict=True))
)
def test_dcp_loads_a_fresh_optimizer_that_does_not_know_the_roles(ranks, tmp_path, name, storage):
    ranks(2).run(test_dcp.resumes, tmp_path, name, storage, torch.float32, kind=sharded_sf.RefinedSFMuon)


def test_other_roles_are_refused(tmp_path):
    run = train(start(Setup("none"), "RefinedSFMuon"), 1, 1)
    sharded_sf.save_checkpoint(tmp_path, run.model, run.optimizer)
    other = start(Setup("none"), "RefinedSFMuon", groups=lambda model: [{**one_group(model)[0], "matrix": False}])
    with pytest.raises(sharded_sf.CheckpointError, match=r"first\.weight was trained as a matrix"):
        sharded_sf.load_checkpoint(tmp_path, other.model, other.optimizer)


OLD, NEW = {"betas": (0.9, 0.9)}, {"betas": (0.8, 0.99), "lr": 0.005, "weight_decay": 0.1, "eps": 1e-8}


def first_leg(folder, engine, kind, options):
    run = train(start(Setup(engine), kind, groups=one_group, **OLD | options), 1, 4)
    sharded_sf.save_checkpoint(folder, run.model, run.optimizer, extra="kept")
    return run.validate()


def second_leg(folder, engine, kind, options):
    run = start(Setup(engine), kind, seed=1, groups=one_group, **NEW | options)
    with pytest.raises(sharded_sf.CheckpointError, match="change_method=True"):
        sharded_sf.load_checkpoint(folder, run.model, run.optimizer)
    assert sharded_sf.load_checkpoint(folder, run.model, run.optimizer, change_method=True) == "kept"
    return run.validate(), train(run, 5, 7).validate()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("zero2", torch.optim.AdamW, {}), ("fsdp2", "RefinedSFAdamW", {"storage": "lean", "warmup_steps": 2})),
        (("fsdp2", torch.optim.AdamW, {}), ("zero3", "RefinedSFMuon", {"decoupling_c": 2.0})),
        (("ddp", "RefinedSFAdamW", {"storage": "lean", "decoupling_c": None}), ("zero2", "RefinedSFMuon", {})),
        (("zero3", "RefinedSFAdamW", {"decoupling_c": None}), ("zero2", torch.optim.AdamW, {})),
        (("ddp", torch.optim.AdamW, {}), ("fsdp2", "Muon", {})),
    ],
    ids=str,
)
def test_a_run_changes_method_from_x_with_v_and_the_step(ranks, tmp_path, old, new):
    x = ranks(2).run(first_leg, tmp_path, *old)[0]
    loaded, final = ranks(3).run(in_fp32, second_leg, tmp_path, *new)[0]
    assert_same_bits(loaded, x)
    _, kind, options = new
    is_averaged, has_matrices = str(kind).startswith("RefinedSF"), str(kind).endswith("Muon")
    settings = start(Setup("none"), kind, **NEW | options).optimizer.defaults | (
        {} if has_matrices else {"momentum": 0}
    )
    for name in SHAPES.keys() - {"second.frozen"}:
        expected = (ScheduleFree if is_averaged else Muon)(x[name], has_matrices and MATRICES.get(name))
        v = sum(0.1 * 0.9 ** (4 - step) * slopes(step)[name].double() ** 2 for step in range(1, 5))
        expected.t, expected.v = 4, v / (1 - 0.9**4) * (1 - 0.99**4)
        for step in 5, 6, 7:
            warm = min(1, (step - 4) / settings["warmup_steps"]) if settings.get("warmup_steps") else 1
            expected.step(slopes(step)[name], **settings | {"lr": 0.005 * warm, "warmup_steps": 0})
        assert_close({name: final[name]}, {name: expected.x}, 2e-6)


@pytest.mark.parametrize(("old", "cause"), [("RefinedSFMuon", "trained as a matrix"), ("Sophia", "same second moment")])
def test_a_change_that_would_lack_v_is_refused(tmp_path, old, cause):
    first_leg(tmp_path, "none", old, {})
    run = start(Setup("none"))
    with pytest.raises(sharded_sf.CheckpointError, match=f"state of {old} cannot become.*{cause}"):
        sharded_sf.load_checkpoint(tmp_path, run.model, run.optimizer, change_method=True)
