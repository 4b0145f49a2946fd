"""Runs and shards that version 0.1 wrote. `runs.json` has their options, and their losses after the checkpoint."""

import json
import shutil
from pathlib import Path

import pytest

from sharded_sf.pretrain import changes
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.loop import train
from tests.pretrain.support import metrics_of, tiny_config

SAMPLES = Path(__file__).with_name("version_0_1")
RUNS = json.loads((SAMPLES / "runs.json").read_text())


@pytest.fixture(autouse=True)
def beside_the_data(monkeypatch):
    monkeypatch.chdir(SAMPLES)


def resume(name, folder, **options):
    """Go on from the run's checkpoint, and return the losses of steps 3 to 14, which pass the end of the data."""
    shutil.copytree(SAMPLES / "checkpoints" / name, folder / "checkpoints/step-00000002", dirs_exist_ok=True)
    train(tiny_config(folder, **RUNS[name]["options"], save_every=14, **options))
    return [record["loss"] for record in metrics_of(folder)]


@pytest.mark.parametrize("name", ["stream", "shards", "flat"])
def test_a_run_goes_on_with_the_batches_that_it_would_have_had(tmp_path, name):
    assert resume(name, tmp_path) == pytest.approx(RUNS[name]["losses"], rel=1e-6)


@pytest.mark.parametrize(
    ("name", "message", "remedy"),
    [
        ("lines", "data.sample_by: line -> file.*change that back", {"data.sample_by": "line"}),
        ("splits", "only its train split; set split to all", {"data.split": "all"}),
    ],
)
def test_a_run_under_an_earlier_default_is_refused_until_it_asks_for_it(tmp_path, name, message, remedy):
    with pytest.raises(ConfigError, match=message):
        resume(name, tmp_path)
    assert resume(name, tmp_path, **remedy) == pytest.approx(RUNS[name]["losses"], rel=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("books", {}, "only the start of a long document is held out"), ("int64", {"data__token_dtype": None}, "uint64")],
)
def test_a_run_that_misread_its_data_goes_on_only_as_a_new_phase(tmp_path, name, options, message):
    with pytest.raises(ConfigError, match=f"{message}.*--new_phase true"):
        resume(name, tmp_path, **options)
    assert len(resume(name, tmp_path, **options, new_phase=True)) == 12


def test_an_option_that_came_later_changes_the_course_only_when_it_is_set():
    saved = json.loads((SAMPLES / "checkpoints/flat/manifest.json").read_text())["extra"]["options"]
    assert not changes.changes_course(saved, tiny_config("unused", **RUNS["flat"]["options"]))
    assert changes.changes_course(saved, tiny_config("unused", **RUNS["flat"]["options"], mask_documents=True))
