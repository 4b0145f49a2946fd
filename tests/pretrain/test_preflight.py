"""What would stop a run later stops it before step 1, and stops a dry run in the same words."""

import shutil
from dataclasses import replace

import pytest

import sharded_sf
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.dry_run import dry_run
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.loop import Observer, train
from sharded_sf.pretrain.output import ROOM_FOR_LOGS
from tests.pretrain.support import checkpoint, checkpoint_steps, contents_of, tiny_config

pytestmark = pytest.mark.usefixtures("unplotted")
JSON = shutil.ignore_patterns("*.json")


class NeverSteps(Observer):
    def on_start(self, run, step):
        raise AssertionError("the run has started")


def assert_both_refuse(config, message):
    with pytest.raises(ConfigError, match=message):
        dry_run(config)
    with pytest.raises(ConfigError, match=message):
        train(config, NeverSteps())


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("torch.optim.Adafactor", "could not be saved.*Adafactor's state 'row_var'"),
        ("torch.optim.Muon", "cannot build the optimizer torch.optim.Muon"),
        ("torch.optim.SparseAdam", "cannot take a step"),
    ],
)
def test_an_optimizer_that_cannot_step_or_be_saved_is_refused(optimizer, message, shards, tmp_path):
    assert_both_refuse(tiny_config(tmp_path, shards, optimizer__name=optimizer, optimizer__weight_decay=0), message)


@pytest.mark.parametrize("name", ["file/run", "file", "dangling/run", "new/" + "x" * 300, "blocked"])
def test_a_folder_that_cannot_be_made_is_refused(name, shards, tmp_path):
    (tmp_path / "blocked").mkdir()
    for file in ("file", "blocked/checkpoints"):
        (tmp_path / file).write_text("mine")
    (tmp_path / "dangling").symlink_to("unmounted/disk")
    assert_both_refuse(tiny_config(tmp_path / name, shards), "output_dir")


@pytest.mark.parametrize(("old", "new", "cause"), [("Muon", "AdamW", "as a matrix"), ("AdamW", "Sophia", "only AdamW")])
def test_a_change_of_optimizer_that_would_lack_state_is_refused(old, new, cause, shards, tmp_path):
    train(tiny_config(tmp_path, shards, steps=2, optimizer__name=old))
    config = tiny_config(tmp_path, shards, optimizer__name=new, resume_from=checkpoint(tmp_path, 2))
    assert_both_refuse(config, f"{cause}.*--model.pretrained true")


def test_an_imported_checkpoint_of_another_model_is_refused(pretrained, shards, tmp_path):
    sharded_sf.import_checkpoint(pretrained["model.name"], tmp_path / "imported")
    options = {"model.name": tmp_path / "imported", "resume_from": tmp_path / "imported"}
    assert "Start: step 0" in dry_run(tiny_config(tmp_path / "run", shards, **options))
    other = tiny_config(tmp_path / "run", shards, **options, model__config__hidden_act="relu")
    assert_both_refuse(other, r"not the checkpoint's \(hidden_act: silu -> relu\)")

    sharded_sf.import_checkpoint(
        shutil.copytree(pretrained["model.name"], tmp_path / "bare", ignore=JSON), tmp_path / "b"
    )
    with pytest.raises(ConfigError, match=r"embed_tokens.weight is \(\d+, 16\) in the model, and \(257, 16\)"):
        dry_run(tiny_config(tmp_path / "run", shards, resume_from=tmp_path / "b"))


def test_a_dry_run_finds_what_a_resume_would_and_changes_nothing(shards, tmp_path):
    class RunsDry(Observer):
        def on_start(self, run, step):
            with pytest.raises(ConfigError, match="another run is writing"):
                dry_run(run.config)

    train(tiny_config(tmp_path, shards), RunsDry())
    before = contents_of(tmp_path)
    assert f"Start: step 6, from {checkpoint(tmp_path, 6)}" in dry_run(tiny_config(tmp_path, shards, steps=9))
    assert "Start: step 2" in dry_run(tiny_config(tmp_path, shards, resume_from=checkpoint(tmp_path, 2)))
    assert contents_of(tmp_path) == before
    assert_both_refuse(tiny_config(tmp_path, shards, seed=1), "seed: 0 -> 1")
    assert_both_refuse(tiny_config(tmp_path, shards, steps=5), "past steps 5")


def test_the_room_for_all_that_a_run_keeps_is_checked(shards, tmp_path, monkeypatch):
    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))

    usage = shutil.disk_usage(tmp_path)
    options = {"steps": 12, "keep_last": 1, "keep_every": 4, "export_every": 3}
    train(tiny_config(tmp_path / "measured", shards, **options))
    assert checkpoint_steps(tmp_path / "measured") == [4, 8, 12]
    kept = sum(map(len, contents_of(tmp_path / "measured").values()))
    one = sum(map(len, contents_of(checkpoint(tmp_path / "measured", 4)).values()))

    config = tiny_config(tmp_path / "run", shards, **options)
    for free in (4096, ROOM_FOR_LOGS + kept):
        leave(free)
        assert_both_refuse(config, "too little room")
    assert "would be refused" in dry_run(replace(config, dry_run_ranks=2))
    leave(ROOM_FOR_LOGS + kept + 2 * one)  # two routine checkpoints are there for a while
    train(config)
    assert checkpoint_steps(tmp_path / "run") == [4, 8, 12]


def start_in_own_folder(start, config):
    """Each rank has a disk of its own, on which the same relative path is another folder."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError) as refusal:
        patch.chdir(f"{config.output_dir}/node{cluster.rank()}")
        start(replace(config, output_dir="run"))
    return str(refusal.value)


@pytest.mark.parametrize("start", [train, dry_run])
def test_a_folder_that_the_ranks_do_not_share_is_refused(start, ranks, shards, tmp_path):
    for rank in range(2):
        (tmp_path / f"node{rank}").mkdir()
    messages = ranks(2).run(start_in_own_folder, start, tiny_config(tmp_path, shards))
    assert ["shared file system" in message for message in messages] == [True, True]
    assert not list(tmp_path.rglob("metrics.jsonl"))


def test_a_dry_run_plans_for_the_ranks_that_it_is_launched_on(ranks, shards, tmp_path):
    reports = ranks(2).run(dry_run, tiny_config(tmp_path / "run", shards))
    assert "192 tokens = 2 ranks x 2 micro-batches x 3 sequences" in reports[0]
    assert not list(tmp_path.iterdir())
