"""What the trainer may delete in its folder, and what it must leave alone, set aside or refuse."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import sharded_sf
from sharded_sf.pretrain.errors import ConfigError, DivergedError
from sharded_sf.pretrain.ledger import LEDGER
from sharded_sf.pretrain.loop import Observer, train
from sharded_sf.pretrain.metrics import MAX_LINE_BYTES, records_in
from sharded_sf.pretrain.plot import MAX_BUCKETS, ThinnedCurve, plot_losses
from tests.pretrain.support import (
    assert_same_run,
    checkpoint,
    checkpoint_steps,
    contents_of,
    metrics_of,
    tiny_config,
)

pytestmark = pytest.mark.usefixtures("unplotted")


@pytest.fixture(scope="module")
def originals(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("originals")
    train(tiny_config(folder / "run", shards))
    train(tiny_config(folder / "other", shards, steps=8, keep_last=4, optimizer__lr=1e-3))
    return folder


@pytest.fixture
def run(originals, tmp_path):
    """A finished run with checkpoints at steps 2, 4 and 6."""
    return shutil.copytree(originals / "run", tmp_path / "run")


@pytest.fixture
def other(originals, tmp_path):
    """Another run of the same model on the same data, with checkpoints at steps 2, 4, 6 and 8."""
    return shutil.copytree(originals / "other", tmp_path / "other")


def link(source, place):
    place.symlink_to(source)


def assert_refused(config, message):
    folder = Path(config.output_dir)
    before = contents_of(folder)
    with pytest.raises(ConfigError, match=message):
        train(config)
    unlogged = dict.fromkeys(["train.log", ".lock"])
    assert contents_of(folder) | unlogged == before | unlogged


@pytest.mark.parametrize("bring", [link, shutil.copytree])
def test_another_runs_checkpoint_starts_a_run_and_is_never_deleted(bring, other, shards, tmp_path):
    before, new = contents_of(other), tmp_path / "new"
    (new / "checkpoints").mkdir(parents=True)
    bring(checkpoint(other, 2), checkpoint(new, 2))
    train(tiny_config(new, shards, steps=8, keep_last=1))
    assert (checkpoint_steps(new), metrics_of(new)[0]["step"]) == ([2, 8], 3)
    assert contents_of(other) == before
    assert contents_of(checkpoint(new, 2)) == contents_of(checkpoint(other, 2))


@pytest.mark.parametrize("bring", [link, shutil.copytree])
def test_a_run_does_not_jump_to_a_later_checkpoint_of_another(bring, run, other, shards):
    bring(checkpoint(other, 8), checkpoint(run, 8))
    assert_refused(tiny_config(run, shards, steps=10), "step-00000008 was saved by another run")


def test_resume_from_is_refused_where_an_unrelated_run_lies(run, other, shards):
    config = tiny_config(run, shards, steps=10, resume_from=checkpoint(other, 4))
    assert_refused(config, "holds a run that .* is not known to be part of")
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "model")
    assert_refused(config, "holds a run")  # its metrics are still there


def test_milestones_and_the_checkpoint_gone_back_to_outlast_their_options(run, shards):
    train(tiny_config(run, shards, steps=10, keep_last=1, keep_every=4, resume_from=checkpoint(run, 6)))
    train(tiny_config(run, shards, steps=14, keep_last=1))
    assert checkpoint_steps(run) == [4, 6, 8, 14]


def test_a_checkpoint_that_the_user_has_touched_stays(run, other, shards):
    (checkpoint(run, 2) / "eval.txt").write_text("0.31")
    (run / "best").symlink_to("checkpoints/step-00000004")
    shutil.rmtree(checkpoint(run, 6))
    train(tiny_config(run, shards, steps=8))
    shutil.rmtree(checkpoint(run, 6))
    shutil.copytree(checkpoint(other, 6), checkpoint(run, 6))
    train(tiny_config(run, shards, steps=10, keep_last=1))
    assert checkpoint_steps(run) == [2, 4, 6, 10]
    for step in checkpoint_steps(run):
        sharded_sf.verify_checkpoint(checkpoint(run, step))


def test_a_copy_in_progress_is_refused_or_set_aside(run, originals, shards):
    manifests = {step: (checkpoint(run, step) / "manifest.json").read_bytes() for step in (2, 4, 6)}
    for step in manifests:
        (checkpoint(run, step) / "manifest.json").unlink()
    assert_refused(tiny_config(run, shards), "step-00000006 has no manifest.json")

    (checkpoint(run, 2) / "manifest.json").write_bytes(manifests[2])
    unfinished = contents_of(checkpoint(run, 6))
    train(tiny_config(run, shards))
    assert contents_of(run / "abandoned/1/step-00000006") == unfinished
    assert metrics_of(run / "abandoned/1") == metrics_of(originals / "run")


@pytest.mark.parametrize(
    "edit",
    [None, lambda _: '{"saves": 3}', lambda text: text.replace('"routine": true', '"routine": "false"')],
    ids=["deleted", "replaced", "a string for a boolean"],
)
def test_without_a_readable_ledger_nothing_from_before_is_deleted(edit, run, shards):
    (run / LEDGER).write_text(edit((run / LEDGER).read_text())) if edit else (run / LEDGER).unlink()
    train(tiny_config(run, shards, steps=10, keep_last=1))
    assert checkpoint_steps(run) == [2, 4, 6, 10]


class Wrecks(Observer):
    """Multiplies the weights after step 4, just before they are saved."""

    def __init__(self, factor):
        self.factor = factor

    def on_step(self, run, metrics):
        if metrics["step"] == 4:
            with torch.no_grad():
                run.engine.module.model.norm.weight.mul_(self.factor)


def test_the_last_good_checkpoint_outlasts_one_that_holds_nan(shards, tmp_path):
    with pytest.raises(DivergedError):
        train(tiny_config(tmp_path, shards, steps=20, keep_last=1), Wrecks(float("nan")))
    assert checkpoint_steps(tmp_path) == [2, 4]
    sharded_sf.verify_checkpoint(checkpoint(tmp_path, 2))


def test_the_last_good_checkpoint_outlasts_a_wreck_whose_loss_is_finite(shards, tmp_path):
    train(tiny_config(tmp_path, shards, steps=10, keep_last=1), Wrecks(1000))
    assert checkpoint_steps(tmp_path) == [2, 10]


def test_lines_of_metrics_that_cannot_be_read_stay_with_all_that_follows(run, originals, shards):
    strange = [b"\n", b"\xff note\n", b"[" * 100_000 + b"\n", b'{"step": "x"}\n', b"7\n", b"x" * MAX_LINE_BYTES + b"\n"]
    first, *rest = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([first, *strange, *rest, b'{"step": 7, "lo']))
    shutil.rmtree(checkpoint(run, 6))
    train(tiny_config(run, shards))
    assert (run / "metrics.jsonl").read_bytes().startswith(b"".join([first, *strange, *rest[:3]]))
    assert (run / "abandoned/metrics.jsonl").read_bytes() == b"".join([*rest[3:], b'{"step": 7, "lo\n'])
    assert_same_run(originals / "run", run)


def test_a_finished_model_is_set_aside_and_the_users_files_stay_in_its_place(run, shards):
    first = contents_of(run / "model")
    (run / "model/README.md").write_text("mine")
    train(tiny_config(run, shards))
    assert not (run / "abandoned").exists(), "the same model needs no second copy"
    (run / "loss.png").write_text("the user's own plot")
    train(tiny_config(run, shards, steps=8))
    assert (run / "model/README.md").read_text() == "mine"
    assert contents_of(run / "abandoned/1/model") == first
    assert (run / "model/model.safetensors").read_bytes() != first["model.safetensors"]
    assert (run / "abandoned/2/loss.png").read_text() == "the user's own plot"


def test_nothing_is_written_through_a_link_to_another_run(run, other, shards):
    before = contents_of(other)
    shutil.rmtree(run / "model")
    for name in ("model", "metrics.jsonl", "loss.png"):
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(f"../other/{name}")
    train(tiny_config(run, shards, steps=7))
    assert contents_of(other) == before
    assert {path.resolve() for path in run.glob("abandoned/*/*") if path.is_symlink()} == {
        other / name for name in ("model", "metrics.jsonl", "loss.png")
    }


def test_checkpoints_may_be_a_link_to_another_disk(run, shards, tmp_path):
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "disk"))
    train(tiny_config(run, shards, steps=8, keep_last=1, resume_from=checkpoint(run, 4)))
    assert checkpoint_steps(run) == [4, 8]
    sharded_sf.verify_checkpoint(tmp_path / "disk/abandoned/1/step-00000006")


def test_a_copy_that_shares_the_linked_checkpoints_is_refused_and_a_moved_run_goes_on(run, shards, tmp_path):
    train(tiny_config(run, shards, steps=8))
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "disk"))
    assert_refused(tiny_config(shutil.copytree(run, tmp_path / "copy", symlinks=True), shards, steps=14), "also the")
    assert checkpoint_steps(run) == [4, 6, 8]
    train(tiny_config(run.rename(tmp_path / "moved"), shards, steps=10))
    assert checkpoint_steps(tmp_path / "moved") == [6, 8, 10]


def test_a_checkpoint_that_a_branch_began_at_or_a_deep_link_leads_to_stays(run, shards, tmp_path):
    train(tiny_config(tmp_path / "branch", shards, resume_from=checkpoint(run, 2)))
    (run / "picks").mkdir()
    (run / "picks/best.json").symlink_to("../checkpoints/step-00000004/manifest.json")
    train(tiny_config(run, shards, steps=10, keep_last=1))
    assert checkpoint_steps(run) == [2, 4, 10]
    sharded_sf.verify_checkpoint(checkpoint(run, 2))


def test_another_spelling_of_resume_from_does_not_go_back_again(run, shards, monkeypatch):
    train(tiny_config(run, shards, steps=8, resume_from=checkpoint(run, 4)))
    before = contents_of(run / "abandoned")
    monkeypatch.chdir(run)
    train(tiny_config(run, shards, steps=10, resume_from="checkpoints/step-00000004/"))
    assert before.items() <= contents_of(run / "abandoned").items()
    assert not list(run.glob("abandoned/*/step-00000008"))


def test_a_dry_run_from_python_only_prints(run, shards, capsys):
    before = contents_of(run)
    train(tiny_config(run, shards, steps=12, keep_last=1, dry_run=True))
    assert "Start: step 6" in capsys.readouterr().out
    assert contents_of(run) == before


def released_config(folder, **changes):
    """The options with which commit a21aa34 wrote `released_run`, with steps 4 and keep_every 2."""
    for name, count in ("a", 4000), ("b", 200):
        (np.arange(count) ** 2 % 251).astype(np.uint16).tofile(folder.parent / f"{name}.bin")
    model = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    data = {"data.path": folder.parent / "a.bin", "data.validation_path": folder.parent / "b.bin"}
    return tiny_config(folder, **data, model__config=model | {"vocab_size": 257}, validate_every=2, **changes)


@pytest.mark.parametrize("goes_back", [False, True])
def test_a_folder_of_the_first_release_resumes_and_loses_nothing(goes_back, tmp_path):
    sample = Path(__file__).with_name("released_run")
    run = shutil.copytree(sample, tmp_path / "run")
    back = {"resume_from": checkpoint(run, 2)} if goes_back else {}
    train(released_config(run, steps=8, keep_last=1, **back))
    train(released_config(tmp_path / "unbroken", steps=8))

    for expected, record in zip(metrics_of(tmp_path / "unbroken"), metrics_of(run), strict=True):
        assert record == pytest.approx(expected, rel=1e-5)
    assert checkpoint_steps(run) == ([2, 8] if goes_back else [2, 4, 8])
    kept = set(contents_of(run).values())
    assert [name for name, content in contents_of(sample).items() if content not in kept] == (
        [] if goes_back else ["metrics.jsonl"]
    )


def test_the_plot_takes_flat_memory_and_keeps_every_spike(tmp_path):
    outline = ThinnedCurve()
    for step in range(1, 100_001):
        outline.add((step, {31_415: 9.0, 77_777: 0.5}.get(step, 3 - step / 1e6)))
    assert len(outline.points()) <= 2 * MAX_BUCKETS
    assert {(31_415, 9.0), (77_777, 0.5)} < set(outline.points())

    file, padding = tmp_path / "metrics.jsonl", "x" * 10_000
    file.write_text("".join(json.dumps({"step": n, "loss": 1 / n, "note": padding}) + "\n" for n in range(1, 3001)))
    plot_losses([], tmp_path / "loss.png")  # loads matplotlib and its fonts
    tracemalloc.start()
    plot_losses(records_in(file), tmp_path / "loss.png")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < file.stat().st_size / 5
