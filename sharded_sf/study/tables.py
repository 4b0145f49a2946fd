"""A study's results as rows, and as CSV files."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from sharded_sf.study.results import RunResult, VariantOutcome
from sharded_sf.study.statistics import STATISTICS

Row = dict[str, Any]

_RUN = ("label", "lr", "seed")
_CURVES = ("step", "tokens", "loss", "val_loss", "val_loss_at_y")


def summary_row(outcome: VariantOutcome, baseline: VariantOutcome) -> Row:
    last = outcome.finals[0].records[-1] if outcome.finals else {}
    return {
        "label": outcome.label,
        "lr": outcome.lr,
        "lr_at_edge": outcome.lr_edge,
        "seeds": len(outcome.finals),
        "seeds_diverged": outcome.seeds_diverged,
        "val_loss_mean": outcome.mean,
        "val_loss_std": outcome.spread,
        "val_loss_min": min(outcome.losses, default=None),
        "val_loss_max": max(outcome.losses, default=None),
        "tokens_to_baseline": None if baseline.mean is None else outcome.tokens_to_reach(baseline.mean),
        "step_seconds": median(each.step_seconds for each in outcome.finals) if outcome.finals else None,
        "state_bytes": last.get("state_bytes"),
        "parameters": last.get("parameters"),
    }


def write_tables(folder: Path, outcomes: Sequence[VariantOutcome], baseline: VariantOutcome) -> None:
    summary = [summary_row(outcome, baseline) for outcome in outcomes]
    runs = [({"label": each.label, "lr": run.lr, "seed": run.seed}, run) for each in outcomes for run in each.runs]
    _write_csv(folder / "summary.csv", list(summary[0]), summary)
    _write_csv(
        folder / "runs.csv",
        [*_RUN, "val_loss", "step_seconds", "divergence", "folder"],
        (key | _ending(run) for key, run in runs),
    )
    _write_csv(folder / "curves.csv", [*_RUN, *_CURVES], (row | key for key, run in runs for row in run.records))
    _write_csv(
        folder / "updates.csv",
        [*_RUN, "step", "tokens", "layer", *STATISTICS],
        (key | row for key, run in runs for row in _updates(run)),
    )


def _ending(run: RunResult) -> Row:
    ending = {"val_loss": run.val_loss, "step_seconds": run.step_seconds, "divergence": run.divergence}
    return ending | {"folder": run.folder.name}


def _updates(run: RunResult) -> Iterator[Row]:
    for record in run.records:
        layers: dict[str, Row] = {}
        for key, value in record.items():
            statistic, _, layer = key.partition("/")
            if statistic in STATISTICS:
                layers.setdefault(layer or "all", {})[statistic] = value
        for layer, values in layers.items():
            yield {"step": record["step"], "tokens": record["tokens"], "layer": layer, **values}


def _write_csv(path: Path, columns: list[str], rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    """Format a CSV cell. Text that starts like a formula is marked, because a spreadsheet would run it."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
