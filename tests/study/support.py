"""Tiny studies, and reading what they wrote."""

import csv
import os
from pathlib import Path
from unittest import mock

import yaml

from sharded_sf.pretrain.errors import Interrupted, TrainingError
from sharded_sf.study.config import parse_study
from sharded_sf.study.runner import compare
from tests.pretrain.support import ENGINES, TINY, flags

ADAMW, SCHEDULE_FREE, SOPHIA = {"name": "AdamW"}, {"name": "RefinedSFAdamW"}, {"name": "Sophia"}


def tiny_study(folder, data=None, train=None, **options):
    """A study in a file, with a tiny model. `train` has dotted names."""
    Path(folder).mkdir(exist_ok=True)
    file = Path(folder, "study.yaml")
    options = {"output_dir": str(Path(folder, "out")), "statistics_every": 2, "optimizers": [ADAMW]} | options
    file.write_text(yaml.safe_dump(options, sort_keys=False), encoding="utf-8")
    quicker = {"micro_batch_size": 12, "save_every": 6, "max_skipped_steps": 2}
    train = TINY | quicker | ({"data.path": data} if data else {}) | (train or {})
    return parse_study([str(file), *flags({f"train.{name}": value for name, value in train.items()})])


def compare_under(engine, study):
    """Run on each rank of a pool. Returns the expected error, if the study ends with one."""
    with mock.patch.dict(os.environ, ENGINES[engine]):
        try:
            compare(study)
        except (TrainingError, Interrupted) as error:
            return error
    return None


def table(study, name, **where):
    with Path(study.output_dir, "report", f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if where.items() <= row.items()]


def report_of(study):
    return Path(study.output_dir, "report/report.md").read_text(encoding="utf-8")


def written_at(study):
    """When each run's metrics last changed."""
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(study.output_dir).glob("runs/*/metrics.jsonl")}
