"""The results of single runs, and of a variant over its learning rates and seeds."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from sharded_sf.pretrain.report import read_metrics
from sharded_sf.pretrain.run import HESSIAN_EVERY
from sharded_sf.study.variants import Variant

RESULT = "result.json"

Curve = dict[int, float]  # by the tokens trained on


@dataclass(frozen=True)
class RunResult:
    """A run that has ended."""

    folder: Path
    lr: float
    seed: int
    val_loss: float | None  # None if it diverged
    divergence: str | None

    @classmethod
    def read(cls, folder: Path, vocabulary_size: int) -> "RunResult":
        saved = json.loads((folder / RESULT).read_bytes())
        divergence = saved["divergence"] or divergence_in(read_metrics(folder), vocabulary_size)
        val_loss = None if divergence else saved["val_loss"]
        return cls(folder, saved["optimizer"]["lr"], saved["seed"], val_loss, divergence)

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder)

    def curve(self, name: str) -> Curve:
        return {record["tokens"]: record[name] for record in self.records if record.get(name) is not None}

    @property
    def step_seconds(self) -> float:
        """The median over stretches of steps, each with one of Sophia's estimates. It passes over the start-up."""
        tokens = self.records[0]["tokens"]
        seconds = [tokens / record["tokens_per_second"] for record in self.records]
        starts = range(0, max(1, len(seconds) - HESSIAN_EVERY + 1), HESSIAN_EVERY)
        return median(fmean(seconds[start : start + HESSIAN_EVERY]) for start in starts)


def divergence_in(records: Sequence[dict[str, Any]], vocabulary_size: int) -> str | None:
    """Return how a run that reached its last step diverged, if it did."""
    initial, final = records[0]["initial_val_loss"], records[-1].get("val_loss")
    if initial is None or final is None:
        cause = "the validation loss is not finite"
    elif final > initial:
        cause = f"the validation loss rose from {initial:.4g} to {final:.4g}"
    elif math.isclose(final, math.log(vocabulary_size), abs_tol=1e-4):  # random weights start a little above it
        cause = f"the validation loss, {final:.4g}, is that of a uniform guess"
    elif all(record.get("skipped") for record in records[-2:]):
        cause = "the gradient was not finite in its last steps"
    else:
        return None
    return f"the run diverged: {cause}"


def best_of(results: Iterable[RunResult]) -> RunResult | None:
    return min((each for each in results if not each.divergence), key=lambda each: each.val_loss or 0, default=None)


@dataclass(frozen=True)
class VariantOutcome:
    """A variant's search on the first seed, and the repeats of its best rate on the others."""

    variant: Variant
    search: list[RunResult]
    repeats: list[RunResult]

    @property
    def label(self) -> str:
        return self.variant.label

    @property
    def runs(self) -> list[RunResult]:
        return self.search + self.repeats

    @property
    def lr(self) -> float | None:
        best = best_of(self.search)
        return best.lr if best else None

    @property
    def lr_edge(self) -> str | None:
        return edge_of(self.lr, [each.lr for each in self.search])

    @property
    def finals(self) -> list[RunResult]:
        """The runs at the best rate that did not diverge, one for each seed."""
        return [each for each in self.runs if each.lr == self.lr and not each.divergence]

    @property
    def seeds_diverged(self) -> int:
        return 1 + len(self.repeats) - len(self.finals)

    @property
    def losses(self) -> list[float]:
        return [each.val_loss for each in self.finals if each.val_loss is not None]

    @property
    def mean(self) -> float | None:
        return fmean(self.losses) if self.losses else None

    @property
    def spread(self) -> float | None:
        return stdev(self.losses) if len(self.losses) > 1 else None

    @property
    def standing(self) -> tuple[bool, float]:
        """A key to sort by. A mean over the seeds that survived flatters, so it comes after the whole ones."""
        return self.seeds_diverged > 0, math.inf if self.mean is None else self.mean

    def curve(self, name: str, combine: Callable[[Iterable[float]], float] = fmean) -> Curve:
        """Return the mean over the seeds, or another summary, wherever all of them have a value."""
        curves = [each.curve(name) for each in self.finals]
        shared = [tokens for tokens in curves[0] if all(tokens in curve for curve in curves)] if curves else []
        return {tokens: combine(curve[tokens] for curve in curves) for tokens in shared}

    def tokens_to_reach(self, loss: float) -> int | None:
        """Return where the mean validation curve first falls to a loss, on a straight line between validations."""
        if not self.finals:
            return None
        initial = fmean(each.records[0]["initial_val_loss"] for each in self.finals)
        if initial <= loss:
            return 0
        for (start, above), (end, below) in pairwise(({0: initial} | self.curve("val_loss")).items()):
            if below <= loss:
                return round(start + (end - start) * (above - loss) / (above - below))
        return None

    @property
    def layers(self) -> list[str]:
        names = (name for each in self.finals[:1] for record in each.records for name in record)
        return list(dict.fromkeys(name.partition("/")[2] for name in names if name.startswith("update_rms/")))

    def late_mean(self, name: str) -> float | None:
        """Return the mean of a statistic over the seeds and the second half of training."""
        curve = self.curve(name)
        late = [value for tokens, value in curve.items() if 2 * tokens > self.finals[0].records[-1]["tokens"]]
        return fmean(late) if late else None


def edge_of(best: Any, tried: Sequence[Any]) -> str | None:
    """Tell whether the best value is the "lowest" or the "highest" number tried, so that a better may lie beyond."""
    numbers = [value for value in tried if type(value) in (int, float)]
    if len(numbers) < 2:
        return None
    return "lowest" if best == min(numbers) else "highest" if best == max(numbers) else None


def grids_of(outcomes: Iterable[VariantOutcome]) -> dict[str, list[list[VariantOutcome]]]:
    """Return the entries whose grids have several settings, as rows. The last setting varies along a row."""
    grids: dict[str, dict[tuple[str, ...], list[VariantOutcome]]] = {}
    for outcome in outcomes:
        if fixed := tuple(outcome.variant.settings[:-1]):
            grids.setdefault(outcome.variant.family, {}).setdefault(fixed, []).append(outcome)
    return {family: list(rows.values()) for family, rows in grids.items()}
