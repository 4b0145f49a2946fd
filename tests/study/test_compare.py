"""Whole studies on the real trainer."""

import importlib
import json
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from sharded_sf.pretrain.errors import ConfigError, Interrupted
from sharded_sf.pretrain.loop import train
from sharded_sf.pretrain.report import read_metrics
from sharded_sf.study import main, runner
from sharded_sf.study.identity import run_name
from sharded_sf.study.runner import compare
from tests.pretrain.support import ROOT, documents, metrics_of, tiny_config, weights_of, write_jsonl
from tests.study.support import ADAMW, SCHEDULE_FREE, SOPHIA, compare_under, report_of, table, tiny_study, written_at


@pytest.fixture
def unreported(monkeypatch):
    """Plots take longer than these runs do."""
    monkeypatch.setattr(runner, "write_report", lambda *_: None)
    monkeypatch.setattr("sharded_sf.pretrain.exports.plot_losses", lambda _, path: path.touch())


def folders_of(study):
    return sorted(Path(study.output_dir, "runs").iterdir())


def test_a_search_with_divergence_and_its_report(tmp_path, shards):
    # The second rate ends with a finite loss that is worse than at the start, and the third never ends.
    study = tiny_study(
        tmp_path, shards, optimizers=[SCHEDULE_FREE, ADAMW], learning_rates=[1e-2, 9, 1e30], seeds=[4, 2]
    )
    compare(study)

    runs = table(study, "runs")
    assert [(run["lr"], run["seed"], bool(run["divergence"])) for run in runs] == 2 * [
        ("0.01", "4", False),
        ("9.0", "4", True),
        ("1e+30", "4", True),
        ("0.01", "2", False),
    ]
    assert "rose from" in runs[1]["divergence"]
    assert "at step 3: the gradient has not been finite" in runs[2]["divergence"]
    firsts = [read_metrics(Path(study.output_dir, "runs", run["folder"]))[0] for run in runs]
    starts = {(run["seed"], first["initial_val_loss"], first["loss"]) for run, first in zip(runs, firsts, strict=True)}
    assert len(starts) == len({loss for *_, loss in starts}) == 2  # one set of weights and batches for each seed

    ours, adamw = table(study, "summary")
    assert float(ours["val_loss_mean"]) == pytest.approx((float(runs[0]["val_loss"]) + float(runs[3]["val_loss"])) / 2)
    assert [int(row["state_bytes"]) / int(row["parameters"]) for row in (ours, adamw)] == [12, 8]
    curve = table(study, "curves", label="RefinedSFAdamW", seed="2")
    assert [row["step"] for row in curve if row["val_loss_at_y"]] == ["3", "6"]
    layers = ["all", "model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm"]
    assert [row["layer"] for row in table(study, "updates", label="AdamW", seed="2", step="4")] == layers
    report = report_of(study)
    for name in ("final", "search", "training", "validation", "updates", "layers"):
        assert f"({name}.png)" in report
        assert Path(study.output_dir, "report", f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_baseline_tuned_for_a_shorter_run_is_a_target(tmp_path, shards):
    short = ADAMW | {"label": "short", "schedule": "linear", "steps": 3, "learning_rates": [1e-3, 3e-3]}
    study = tiny_study(tmp_path, shards, optimizers=[ADAMW, short, SCHEDULE_FREE], targets=["short"], seeds=[0, 1])
    compare(study)

    runs = table(study, "runs", label="short")
    assert [(run["lr"], run["seed"]) for run in runs] == [("0.001", "0"), ("0.003", "0"), ("0.003", "1")]
    rates = [record["lr"] for record in read_metrics(Path(study.output_dir, "runs", runs[0]["folder"]))]
    assert rates == pytest.approx([5e-4, 1e-3, 1e-3])
    rows = report_of(study).split("## Tokens to each baseline's loss")[1].split("##")[0].splitlines()
    assert "| short | not reached | 1.00 (+0.000) |" in rows


def test_a_run_is_the_trainers_own_and_y_is_what_it_trains(tmp_path, shards, unreported):
    """With β1 = 0, y is z whatever C is, and with a huge C, x is z too."""
    grid = SCHEDULE_FREE | {"betas": [0, 0.99], "grid": {"decoupling_c": [1e9, 1]}}
    study = tiny_study(tmp_path, shards, optimizers=[grid])
    compare(study)
    lasts = sorted((read_metrics(folder)[-1] | {"at": folder} for folder in folders_of(study)), key=lambda r: -r["c"])
    unaveraged, averaged = lasts
    assert averaged["val_loss_at_y"] == pytest.approx(unaveraged["val_loss"], rel=1e-6)
    assert averaged["val_loss"] > averaged["val_loss_at_y"] + 0.01

    train(replace(study.run_config(study.variants[1], 3e-3, seed=0), output_dir=str(tmp_path / "alone")))
    alone, studied = weights_of(tmp_path / "alone"), weights_of(averaged["at"])
    assert all(alone[name].equal(studied[name]) for name in alone)


def test_a_study_that_is_stopped_at_every_chance_is_the_unbroken_one(tmp_path, shards, unreported):
    options = {"optimizers": [SOPHIA, SCHEDULE_FREE], "statistics_every": 3}
    unbroken = tiny_study(tmp_path / "unbroken", shards, **options)
    broken = tiny_study(tmp_path / "broken", shards, {"time_limit_minutes": 1e-9}, **options)
    compare(unbroken)
    for step in (1, 3, 4, 1, 3, 4):  # never just before a measurement
        with pytest.raises(Interrupted, match=f"at step {step}"):
            compare(broken)
    compare(broken)
    for one, other in zip(folders_of(unbroken), folders_of(broken), strict=True):
        assert metrics_of(one) == metrics_of(other)
        assert [record["step"] for record in metrics_of(other) if "update_cosine" in record] == [3, 6]


def test_only_what_has_changed_is_trained_again(tmp_path, shards, unreported):
    study = tiny_study(tmp_path, shards)
    compare(study)
    first = written_at(study)
    compare(tiny_study(tmp_path, shards, {"keep_last": 1}, optimizers=[ADAMW | {"label": "renamed"}]))
    assert written_at(study) == first

    compare(tiny_study(tmp_path, shards, optimizers=[ADAMW | {"kwargs": {"eps": 1e-3}}]))
    compare(tiny_study(tmp_path, shards, {"optimizer.weight_decay": 0.5}))
    assert len(written_at(study)) == 3
    assert first.items() <= written_at(study).items()


def test_an_edited_optimizer_is_trained_again(tmp_path, shards, unreported, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    study = tiny_study(tmp_path, shards, optimizers=[{"name": "own_optimizer.Own"}])
    for base in ("SGD", "SGD", "Adamax"):
        (tmp_path / "own_optimizer.py").write_text(f"import torch\nclass Own(torch.optim.{base}): pass\n")
        importlib.invalidate_caches()
        compare(study)
        del sys.modules["own_optimizer"]
    assert len({read_metrics(folder)[-1]["val_loss"] for folder in folders_of(study)}) == len(folders_of(study)) == 2


def test_an_edited_built_in_rule_makes_another_run(tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "sharded_sf", tmp_path / "sharded_sf", ignore=shutil.ignore_patterns("*.pyc"))
    configs = [tiny_config("unused", optimizer__name=name) for name in ("RefinedSFAdamW", "sharded_sf.Sophia", "AdamW")]
    installed = [run_name(config) for config in configs]
    monkeypatch.setattr("sharded_sf.optim.base.__file__", str(package / "optim/base.py"))
    assert [run_name(config) for config in configs] == installed
    with (package / "rules/averaging.py").open("a") as file:
        file.write("EDITED = True\n")
    assert [run_name(config) in installed for config in configs] == [False, False, True]


def test_other_conditions_are_refused(tmp_path, unreported):
    data = write_jsonl(tmp_path / "text.jsonl", documents(100))
    study = tiny_study(tmp_path, data)
    compare(study)
    before = written_at(study)
    record = Path(study.output_dir, "conditions.json")
    conditions = json.loads(record.read_text())
    del conditions["train.mask_documents"]  # as before that option existed
    record.write_text(json.dumps(conditions))
    compare(study)
    with pytest.raises(ConfigError, match=r"train\.steps: 6 -> 12"):
        compare(tiny_study(tmp_path, data, {"steps": 12}))
    with pytest.raises(ConfigError, match="statistics_every: 2 -> 3"):
        compare(tiny_study(tmp_path, data, statistics_every=3))
    write_jsonl(data, documents(100, seed=1))
    with pytest.raises(ConfigError, match="content of the data"):
        compare(study)
    assert written_at(study) == before

    shutil.rmtree(Path(study.output_dir, "runs"))
    compare(study)  # nothing stale is left
    assert written_at(study).keys() == before.keys()


def test_sharded_studies_report_what_one_process_does(tmp_path, shards, pretrained, ranks):
    options = {"optimizers": [ADAMW | {"label": "diverges", "lr": 1e30}, SCHEDULE_FREE]}
    alone, *sharded = (tiny_study(tmp_path / name, shards, pretrained, **options) for name in ("1", "zero3", "fsdp2"))
    compare(alone)
    for engine, study in zip(("zero3", "fsdp2"), sharded, strict=True):
        assert ranks(2).run(compare_under, engine, study) == [None, None]
        assert [row["seeds_diverged"] for row in table(study, "summary")] == ["1", "0"]
        for name, columns in {
            "summary": ("val_loss_mean", "state_bytes", "parameters"),
            "curves": ("loss", "val_loss", "val_loss_at_y"),
            "updates": ("update_rms", "update_to_weight", "update_cosine"),
        }.items():
            found, wanted = (
                [float(row[key]) for row in table(each, name, label="RefinedSFAdamW") for key in columns if row[key]]
                for each in (study, alone)
            )
            assert wanted
            assert found == pytest.approx(wanted, rel=1e-3)

    # Another launch has other step times, and other random initial weights.
    for error in ranks(2).run(compare_under, "ddp", sharded[0]):
        assert "launch.engine: ZeRO-3 -> DDP" in str(error)


@pytest.mark.parametrize("listed", [False, True])
def test_data_that_has_moved_is_the_same_data(tmp_path, unreported, listed):
    def study_of(path):
        return tiny_study(tmp_path, train={"data.sources": [{"path": str(path)}]} if listed else {"data.path": path})

    data = write_jsonl(tmp_path / "text.jsonl", documents(100))
    compare(study := study_of(data))
    before = written_at(study)
    compare(study_of(data.rename(tmp_path / "moved.jsonl")))
    assert written_at(study) == before


def test_the_command_finds_an_optimizer_in_the_current_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.setattr("sharded_sf.study.exit_status", nullcontext)  # it keeps its signal handlers for good
    Path("nearby.py").write_text("import torch\nclass Own(torch.optim.SGD): pass\n")
    Path("study.yaml").write_text("optimizers: [{name: nearby.Own}]")
    main(["study.yaml", "--dry_run", "true"])
    assert "nearby.Own: lr" in capsys.readouterr().out
