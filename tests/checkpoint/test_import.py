"""Importing the files that DeepSpeed, DCP and torch.save really write."""

import argparse
import copy
import random
import re
import subprocess
import sys

import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import sharded_sf
from sharded_sf import CheckpointError, import_checkpoint, load_checkpoint, save_checkpoint
from tests.checkpoint.runs import (
    OPTIONS,
    assert_close,
    assert_same_run,
    bare,
    everything,
    one_group,
    train,
    whole_state,
)
from tests.engines import SHAPES, Setup, start
from tests.format.samples import assert_same_bits, flip_bit, read_plainly

ZERO = [
    Setup("zero1", "float16"),
    Setup("zero1", "bfloat16", config={"data_types": {"grad_accum_dtype": "fp32"}}),
    Setup("zero2", zero={"round_robin_gradients": True}),
    Setup("zero2", "bfloat16", zero={"parameter_alignment": True, "contiguous_gradients": False}),
    Setup("zero3", "bfloat16", zero={"sub_group_size": 20}),
]
FORMATS = [Setup("ddp"), Setup("fsdp2"), Setup("zero2"), Setup("zero3")]


def save_natively(run, path):
    if run.setup.deepspeed:
        run.model.save_checkpoint(path, client_state={"epoch": 4, "args": argparse.Namespace(seed=1)})
    elif run.setup.engine == "fsdp2":
        model, optimizer = get_state_dict(run.model, run.optimizer)
        dcp.save({"app": {"model": model, "optim": optimizer}, "epoch": 4}, checkpoint_id=path)
    elif run.setup.engine == "none" or torch.distributed.get_rank() == 0:
        states = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
        torch.save(states | {"epoch": 4, "args": argparse.Namespace(seed=1), "rng": torch.get_rng_state()}, path)


def saves_both_ways(folder, setup, storage, training, attach=True):
    run = train(start(setup, storage=storage, attach=attach, **OPTIONS), 1, 3)
    if not training:
        run.bare.eval()
    save_natively(run, folder / "native")
    save_checkpoint(folder / "ours", run.model, run.optimizer)


@pytest.mark.parametrize(("number", "setup"), list(enumerate([*ZERO, *FORMATS])), ids=str)
def test_our_own_state_imports_to_the_bit(ranks, tmp_path, number, setup):
    storage, training = ("full", "lean", "full", "compact")[number % 4], number % 3 != 1
    ranks(3 if number % 2 == 0 else 2).run(saves_both_ways, tmp_path, setup, storage, training, attach=number != 8)
    import_checkpoint(tmp_path / "native", tmp_path / "imported")
    sharded_sf.consolidate_checkpoint(tmp_path / "ours", tmp_path / "expected")
    imported, expected = (sharded_sf.verify_checkpoint(tmp_path / name) for name in ("imported", "expected"))
    assert_same_bits(read_plainly(tmp_path / "imported"), read_plainly(tmp_path / "expected"))
    assert (imported.groups, imported.engine, imported.storage) == (expected.groups, expected.engine, storage)
    assert imported.extra == {"epoch": 4}
    for name, info in expected.tensors.items():
        assert (imported.tensors[name].ties, imported.tensors[name].counters) == (info.ties, info.counters)


def schedulefree_run(setup, steps):
    # One group, because under ZeRO-3 that package counts a step once for each.
    options = {"groups": one_group, "betas": (0.9, 0.99), "weight_decay": 0.1, "warmup_steps": 6}
    run = start(setup, schedulefree.AdamWScheduleFree, **options)
    bare(run).train()
    return train(run, 1, steps)


def saves_theirs(path, setup, kind):
    save_natively(schedulefree_run(setup, 4) if kind is None else train(start(setup, kind), 1, 4), path)


@pytest.mark.parametrize("setup", FORMATS, ids=str)
def test_a_schedulefree_run_goes_on(ranks, tmp_path, setup):
    ranks(2).run(saves_theirs, tmp_path / "native", setup, None)
    import_checkpoint(tmp_path / "native", tmp_path / "imported")
    ours, theirs = start(Setup("none"), seed=1), schedulefree_run(Setup("none"), 9)
    load_checkpoint(tmp_path / "imported", ours.model, ours.optimizer)
    assert_close(train(ours, 5, 9).seen(), theirs.seen())
    ours.optimizer.eval(), theirs.optimizer.eval()
    assert_close(ours.seen(), theirs.seen())


def test_schedulefree_saved_in_eval_mode_as_two_files(tmp_path):
    run = schedulefree_run(Setup("none"), 4)
    run.optimizer.eval()
    (tmp_path / "native").mkdir()
    torch.save(run.model.state_dict(), tmp_path / "native/weights.pth")
    torch.save(run.optimizer.state_dict(), tmp_path / "native/optimizer.pt")
    import_checkpoint(tmp_path / "native", tmp_path / "imported")
    model = load_file(tmp_path / "imported/model.safetensors")
    assert_same_bits({name: model[name] for name in SHAPES}, run.seen())


@pytest.mark.parametrize("setup", FORMATS, ids=str)
def test_adamw_hands_over_its_weights_v_and_t(ranks, tmp_path, setup):
    ranks(2).run(saves_theirs, tmp_path / "native", setup, torch.optim.AdamW)
    import_checkpoint(tmp_path / "native", tmp_path / "imported")
    ours, adamw = start(Setup("none"), seed=1, **OPTIONS), train(start(Setup("none"), torch.optim.AdamW), 1, 4)
    load_checkpoint(tmp_path / "imported", ours.model, ours.optimizer)
    state, theirs, weights = whole_state(ours), whole_state(adamw), adamw.seen()
    for name in SHAPES.keys() - {"second.frozen"}:
        expected = {"z": weights[name], "x": weights[name], "v": theirs[name, "exp_avg_sq"]}
        assert_close({slot: state[name, slot] for slot in expected}, expected, 1e-7)
        assert [state[name, counter] for counter in ("step", "warmup_step", "weight_sum")] == [4, 0, 0]
    group = ours.optimizer.param_groups[0]
    assert (group["betas"], group["warmup_steps"], group["decoupling_c"]) == ((0.9, 0.999), 5, 40.0)


def test_switching_from_adamw_in_mid_run_has_no_spike(tmp_path):
    torch.manual_seed(0)
    model, teacher = (nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)) for _ in range(2))
    inputs = torch.randn(1024, 8)
    targets = teacher(inputs).detach() + 0.05 * torch.randn(1024, 4)

    def losses(optimizer, steps):
        for batch in torch.randint(1024, (steps, 64)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
            yield nn.functional.mse_loss(model(inputs), targets).item()

    adamw = torch.optim.AdamW(model.parameters(), lr=3e-3)
    before = list(losses(adamw, 150))
    torch.save((model.state_dict(), adamw.state_dict()), tmp_path / "adamw.pt")
    import_checkpoint(tmp_path / "adamw.pt", tmp_path / "imported")
    ours = sharded_sf.RefinedSFAdamW(model.parameters(), warmup_steps=10)
    load_checkpoint(tmp_path / "imported", model, ours)
    after = list(losses(ours, 100))
    assert before[-1] < before[0] / 10
    assert max(after) < 1.05 * before[-1] and after[-1] < before[-1]


def convolutions():
    model = nn.Sequential(*(nn.Conv2d(3, 3, 2) for _ in range(3)), nn.BatchNorm2d(3))
    return model.to(memory_format=torch.channels_last)


def save_stepped(path, model, params):
    optimizer = sharded_sf.RefinedSFAdamW(params, lr=0.1)
    for _ in range(3):
        model(torch.randn(2, 3, 6, 6)).sin().sum().backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "ema": model.state_dict(), "opt": optimizer.state_dict()}, path)
    optimizer.eval()


def test_parameters_are_matched_by_name_or_by_the_only_order_that_fits(tmp_path):
    model, names = convolutions(), ["2.weight", "0.weight"]
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbf2.weight\r\n\r\n0.weight \r\n")
    for params, given in [
        (model.parameters(), None),
        ([{"params": [p for p in model.parameters() if (p.dim() > 1) == wide]} for wide in (False, True)], None),
        ([(name, model.get_parameter(name)) for name in names], None),
        (map(model.get_parameter, names), tmp_path / "names.txt"),
    ]:
        save_stepped(tmp_path / "a.pt", model, params)
        import_checkpoint(tmp_path / "a.pt", tmp_path / "b", names=given, overwrite=True)
        assert_same_bits(load_file(tmp_path / "b/model.safetensors"), model.state_dict())
    with pytest.raises(CheckpointError, match="--names"):
        import_checkpoint(tmp_path / "a.pt", tmp_path / "c")
    with pytest.raises(CheckpointError, match="neither the x nor the y"):
        import_checkpoint(tmp_path / "a.pt", tmp_path / "c", names=names[::-1])


def test_a_model_and_an_optimizer_from_different_saves(tmp_path):
    run = train(start(Setup("none")), 1, 2)
    earlier = copy.deepcopy(run.optimizer.state_dict())
    torch.save([train(run, 3, 3).model.state_dict(), earlier], tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="different saves"):
        import_checkpoint(tmp_path / "a.pt", tmp_path / "b")


def test_an_edit_before_the_save_is_honoured(tmp_path):
    run = train(start(Setup("none"), **OPTIONS), 1, 2)
    run.module.root.data.clamp_(-0.1, 0.1)
    save_natively(run, tmp_path / "a.pt")
    import_checkpoint(tmp_path / "a.pt", tmp_path / "b")
    save_checkpoint(tmp_path / "c", run.model, run.optimizer)
    for name in "bc":
        resumed = start(Setup("none"), seed=1)
        load_checkpoint(tmp_path / name, resumed.model, resumed.optimizer)
        assert resumed.seen()["root"].abs().max() < 0.1 + 1e-6
        assert_same_run(resumed, everything(run))


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adamax])
def test_other_optimizers_are_refused(tmp_path, kind):
    saves_theirs(tmp_path / "a.pt", Setup("none"), kind)
    with pytest.raises(CheckpointError, match="is not RefinedSFAdamW"):
        import_checkpoint(tmp_path / "a.pt", tmp_path / "b")


@pytest.mark.parametrize("setup", FORMATS, ids=str)
def test_damage_is_named_or_harmless(ranks, tmp_path, setup):
    """A bit of padding or of an unused zip field changes nothing. Any other must be an error."""
    source, rng = tmp_path / "native", random.Random(0)
    ranks(2).run(saves_theirs, source, setup, "RefinedSFAdamW")
    import_checkpoint(source, tmp_path / "good")
    for file in [*source.glob("*/*.pt"), *source.glob("*.distcp")] or [source]:
        content, errors = file.read_bytes(), []
        for damaged in [*rng.sample(range(len(content)), 6), "cut", "missing"]:
            if damaged == "cut":
                file.write_bytes(content[:-100])
            else:
                file.unlink() if damaged == "missing" else flip_bit(file, damaged, rng.randrange(8))
            try:
                import_checkpoint(source, tmp_path / "out", overwrite=True)
                assert isinstance(damaged, int)
                assert_same_bits(read_plainly(tmp_path / "out"), read_plainly(tmp_path / "good"))
                assert sharded_sf.inspect_checkpoint(tmp_path / "out")["step"] == 4
            except CheckpointError as error:
                errors.append(str(error))
            file.write_bytes(content)
        assert len(errors) > 2 and all(file.name in error for error in errors), errors


def saves_twice(folder):
    run = start(Setup("zero2"), torch.optim.AdamW)
    for step in (1, 2):
        save_natively(train(run, step, step), folder)


def test_zero_files_from_two_saves(ranks, tmp_path):
    ranks(2).run(saves_twice, tmp_path / "native")
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    (tmp_path / "native/global_step1" / name).replace(tmp_path / "native/global_step2" / name)
    with pytest.raises(CheckpointError, match=f"{re.escape(name)} .* different saves"):
        import_checkpoint(tmp_path / "native", tmp_path / "out")


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_runs_and_neither_torch_nor_deepspeed_is_loaded(tmp_path):
    run, marker = train(start(Setup("none")), 1, 1), tmp_path / "marker"
    torch.save([run.model.state_dict(), run.optimizer.state_dict(), MakesAFile(marker)], tmp_path / "a.pt")
    code = "import sys; from sharded_sf.cli import main; assert main() == 0 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "import", tmp_path / "a.pt", tmp_path / "b"], check=True)
    assert not marker.exists()
    torch.load(tmp_path / "a.pt", weights_only=False)[2].close()
    assert marker.exists()
