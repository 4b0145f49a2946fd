"""The plot of a run's losses, made in memory that does not grow with the number of steps."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

MAX_BUCKETS = 1024  # about one for each column of pixels

Point = tuple[int, float]


class ThinnedCurve:
    """A curve thinned to the lowest and the highest point of each stretch of steps, so that every spike shows."""

    def __init__(self) -> None:
        self._width = 1
        self._extremes: dict[int, tuple[Point, Point]] = {}

    def add(self, point: Point) -> None:
        self._include(point)
        while len(self._extremes) > MAX_BUCKETS:
            points, self._extremes, self._width = self.points(), {}, 2 * self._width
            for each in points:
                self._include(each)

    def _include(self, point: Point) -> None:
        bucket = point[0] // self._width
        low, high = self._extremes.get(bucket, (point, point))
        self._extremes[bucket] = point if point[1] < low[1] else low, point if point[1] > high[1] else high

    def points(self) -> list[Point]:
        return sorted({point for pair in self._extremes.values() for point in pair})


def plot_losses(records: Iterable[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    curves = {"loss": ThinnedCurve()}
    for record in records:
        for name, value in record.items():
            is_loss = name == "loss" or name.startswith("val_loss")
            if is_loss and isinstance(value, float) and abs(record["step"]) < sys.maxsize:
                (curves.get(name) or curves.setdefault(name, ThinnedCurve())).add((record["step"], value))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        points = curve.points()
        style: dict[str, Any] = {"linewidth": 0.8, "alpha": 0.6} if name == "loss" else {"marker": "."}
        steps, losses = [step for step, _ in points], [loss for _, loss in points]
        axes.plot(steps, losses, label=name.replace("$", r"\$"), **style)
    axes.set(xlabel="step", ylabel="cross-entropy (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
