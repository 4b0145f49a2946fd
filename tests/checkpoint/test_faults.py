"""Nothing is lost: not to a failing save, a damaged file, or a checkpoint that does not fit."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import sharded_sf
from sharded_sf import CheckpointError, load_checkpoint, save_checkpoint
from sharded_sf.checkpoint import commit
from tests.checkpoint.runs import OPTIONS, assert_same_run, everything, on_one_rank, one_group, train
from tests.engines import SHAPES, Setup, start, two_groups
from tests.format.samples import assert_same_bits, flip_bit, read_plainly, snapshot


def saved_run(folder, setup=None, steps=2, **options):
    run = train(start(setup or Setup("none"), **OPTIONS | options), 1, steps)
    save_checkpoint(folder, run.model, run.optimizer, extra=steps, rank_state=[steps], files={"a.txt": b"text"})
    return run


def killed_at_every_moment(root):
    """Kill a save before its first use of the file system, then before its second, and so on."""
    torch.set_num_threads(1)
    run = train(saved_run(root / "old"), 3, 3)
    save_checkpoint(root / "new", run.model, run.optimizer, extra=3)
    expected, outcomes = {2: read_plainly(root / "old"), 3: read_plainly(root / "new")}, []
    sharded_sf.consolidate_checkpoint(root / "old", root / "whole")
    for earlier in ("old", "whole"):
        for moment in itertools.count():
            folder = shutil.copytree(root / earlier, root / f"{earlier}{moment}")
            if not (child := os.fork()):
                sys.addaudithook(kill_at(moment, folder))
                save_checkpoint(folder, run.model, run.optimizer, extra=3, files={"a.txt": b"new"})
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            outcomes.append(sharded_sf.verify_checkpoint(folder).extra)
            assert_same_bits(read_plainly(folder), expected[outcomes[-1]])
            if status == 0:
                assert len(list(folder.iterdir())) == 3
                break
            assert status == -signal.SIGKILL
    assert outcomes.count(2) > 10 and outcomes.count(3) > 4
    save_checkpoint(root / "old8", run.model, run.optimizer)  # the next save clears up after a killed one
    assert len(list((root / "old8").iterdir())) == 2


def kill_at(moment, folder):
    uses = itertools.count()

    def hook(event, args):
        if event in ("open", "os.rename", "os.remove") and str(folder) in str(args[0]) and next(uses) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    return hook


def test_sigkill_at_any_moment(tmp_path):
    code = f"from {__name__} import *; killed_at_every_moment(Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=Path(__file__).parents[2])


def test_everything_is_synced_before_the_manifest_is_replaced(tmp_path):
    events, fsync, replace = [], os.fsync, os.replace
    with (
        patch("os.fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd))),
        patch("os.replace", lambda *paths: (events.append("replace"), replace(*paths))),
    ):
        saved_run(tmp_path / "a")
    folder, at = tmp_path / "a", events.index("replace")
    assert {path.stat().st_ino for path in (tmp_path, folder, *folder.iterdir())} <= set(events[:at])
    assert folder.stat().st_ino in events[at:]


@contextlib.contextmanager
def no_room_on_rank(rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failing_saves(folder, blocking):
    run, rank = saved_run(folder / "a", Setup("fsdp2")), dist.get_rank()
    before = snapshot(folder / "a")

    def fails(message, path=folder / "a", **options):
        with pytest.raises(CheckpointError, match=message):
            save_checkpoint(path, run.model, run.optimizer, blocking=blocking, **options).wait()
        dist.barrier()
        assert snapshot(folder / "a") == before
        dist.barrier()

    for failing in (0, 1):
        with no_room_on_rank(failing):
            fails(rf"rank-0000{failing}\.safetensors: File too large \(on rank {failing} of 2\)")
    fails("rank_state: cannot hold a set", rank_state={1} if rank else None)
    fails("extra cannot be saved as JSON", extra={"weights": torch.ones(2)})
    fails("plain name", files={"../a.txt": b""})
    fails("shared file system", path=folder / "ab"[rank])
    for state in run.bare.state.values():
        state["step"] += rank
    fails("the ranks disagree about")


@pytest.mark.parametrize("blocking", [True, False])
def test_a_failure_on_one_rank_raises_on_all_and_keeps_the_earlier_save(ranks, tmp_path, blocking):
    ranks(2).run(failing_saves, tmp_path, blocking)


def trains_during_a_save(folder, setup):
    run, go, write_files = saved_run(folder / "blocking", setup), threading.Event(), commit.write_files
    with patch.object(commit, "write_files", lambda *args: go.wait() and write_files(*args)):
        pending = save_checkpoint(folder / "a", run.model, run.optimizer, rank_state=[2], blocking=False)
        train(run, 3, 5)
        assert not pending.done() and not (folder / "a/manifest.json").exists()
        dist.barrier()
        go.set()
        train(run, 6, 12)  # its collectives now run beside those of the save
        pending.wait()
    assert_same_bits(read_plainly(folder / "a"), read_plainly(folder / "blocking"))
    dist.barrier()
    for extra in range(3):
        save_checkpoint(folder / "a", run.model, run.optimizer, extra=extra, blocking=False)
    assert load_checkpoint(folder / "a", run.model, run.optimizer) == 2


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_a_background_save_holds_the_moment_of_the_call(ranks, tmp_path, engine):
    ranks(2).run(trains_during_a_save, tmp_path, Setup(engine))


def damaged_loads(folder, setup):
    saved_run(folder / "sharded", setup, storage="lean")
    saved_run(folder / "other", setup, storage="lean")
    on_one_rank(sharded_sf.consolidate_checkpoint, folder / "sharded", folder / "whole")
    run = train(start(setup, seed=1, lr=0.3), 1, 1)
    before, stranger = everything(run), next((folder / "other").glob("*rank-00001*"))
    damages = [
        lambda file: flip_bit(file, -1),
        lambda file: flip_bit(file, file.stat().st_size * 3 // 4),
        lambda file: os.truncate(file, file.stat().st_size - 1),
        lambda file: shutil.copy(stranger, file),
        Path.unlink,
    ]
    for file in sorted([*folder.glob("sharded/*"), *folder.glob("whole/*")]):
        content = file.read_bytes()
        dist.barrier()
        for damage in damages:
            on_one_rank(damage, file)
            with pytest.raises(CheckpointError, match=file.name):
                load_checkpoint(file.parent, run.model, run.optimizer)
            on_one_rank(file.write_bytes, content)
    assert_same_run(run, before)


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_damage_names_the_file_on_all_ranks_and_changes_nothing(ranks, tmp_path, engine):
    ranks(2).run(damaged_loads, tmp_path, Setup(engine))


def without_root(model):
    return [group | {"params": [p for p in group["params"] if p is not model.root]} for group in two_groups(model)]


def refused(folder, message, setup=None, **options):
    run = train(start(setup or Setup("none"), seed=1, **options), 1, 1)
    before = everything(run)
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(folder, run.model, run.optimizer)
    assert_same_run(run, before)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("the checkpoint lacks first.more", {"shapes": SHAPES | {"first.more": (2,)}}),
        ("the model lacks root", {"shapes": {name: SHAPES[name] for name in SHAPES if name != "root"}}),
        (r"first.weight is \(11, 37\) in the model .* \(37, 11\)", {"shapes": SHAPES | {"first.weight": (11, 37)}}),
        ("third.weight and third.again were saved tied", {"shapes": SHAPES | {"third.again": (2, 64)}, "ties": {}}),
        ("root and first.weight now share the optimizer's group 0.* lr 0.02 and 0.01", {"groups": one_group}),
        ("root was being trained", {"groups": without_root}),
        ("state of RefinedSFAdamW, but the optimizer is AdamW", {"kind": torch.optim.AdamW}),
    ],
)
def test_a_checkpoint_that_does_not_fit(tmp_path, message, options):
    saved_run(tmp_path)
    refused(tmp_path, message, **options)


def test_unequal_counters_do_not_merge_into_a_flat_partition(ranks, tmp_path):
    run = train(start(Setup("none")), 1, 2)
    run.module.root.grad = torch.ones(13)
    run.optimizer.step()
    save_checkpoint(tmp_path, run.model, run.optimizer)
    ranks(2).run(refused, tmp_path, "root and first.bias now share one flat partition.* step 3 and 2", Setup("zero2"))


def test_state_that_cannot_be_resharded_is_refused_by_name(tmp_path):
    run = train(start(Setup("none"), torch.optim.Adafactor), 1, 1)
    with pytest.raises(CheckpointError, match=r"Adafactor's state 'row_var' of first\.weight"):
        save_checkpoint(tmp_path, run.model, run.optimizer)


def test_other_files_in_the_folder_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    saved_run(tmp_path)
    saved_run(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine" and len(list(tmp_path.iterdir())) == 4
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(CheckpointError, match="belongs to something else"):
        saved_run(tmp_path)


@pytest.mark.parametrize("size", ["5GB", 600])
def test_an_export_is_not_left_beside_newer_weights(tmp_path, size):
    saved_run(tmp_path / "run")
    sharded_sf.export_model(tmp_path / "run", tmp_path / "model", max_shard_size=size)
    before = snapshot(tmp_path / "model")
    with pytest.raises(CheckpointError, match=r"holds model\.safetensors"):
        saved_run(tmp_path / "model")
    assert snapshot(tmp_path / "model") == before
    sharded_sf.consolidate_checkpoint(tmp_path / "run", tmp_path / "whole", max_shard_size=size)
    saved_run(tmp_path / "whole")
    assert not list((tmp_path / "whole").glob("model*"))


def test_keys_that_json_would_change_are_refused(tmp_path):
    run = start(Setup("none"))
    state = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [3]).state_dict()
    with pytest.raises(CheckpointError, match=r"extra .* the key 3 .*rank_state"):
        save_checkpoint(tmp_path, run.model, run.optimizer, extra={"schedulers": [state]})
    save_checkpoint(tmp_path, run.model, run.optimizer, rank_state=state)
    assert sharded_sf.load_rank_state(tmp_path) == state
    run.optimizer.param_groups[0]["rates"] = {None: 0.1}
    with pytest.raises(CheckpointError, match=r"'rates' .* the key None"):
        save_checkpoint(tmp_path, run.model, run.optimizer)


def test_no_second_copy_of_the_state(tmp_path, monkeypatch):
    monkeypatch.setattr("sharded_sf.format.parallel.THREADS", 2)
    run = start(Setup("none"), shapes={"weight": (2**12, 2**12)}, ties={})
    run.step(1, {"weight": torch.ones(())})
    for operation in (save_checkpoint, load_checkpoint):
        tracemalloc.start()  # sees numpy's buffers, which is where data from and for files is held
        operation(tmp_path / "a", run.model, run.optimizer)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * 2**24  # one of the three slots
    shutil.rmtree(tmp_path / "a")
