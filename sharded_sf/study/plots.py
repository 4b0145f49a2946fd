"""The report's plots. A grid over several settings gets a panel for each of its rows, to stay readable."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from sharded_sf.study.results import Curve, VariantOutcome, grids_of
from sharded_sf.study.statistics import STATISTICS

_LOSS = "final validation loss"
_LOGARITHMIC = ("update_rms", "update_to_weight")
_MOST_COLUMNS = 2


class _Series(NamedTuple):
    name: str
    outcome: VariantOutcome
    color: str


Panels = dict[str, list[_Series]]  # by title


def write_plots(folder: Path, outcomes: Sequence[VariantOutcome], baseline: VariantOutcome) -> list[str]:
    """Write the plots for which there is something to draw, and return their names."""
    finished = [each for each in outcomes if each.finals]
    panels = _panels(outcomes, baseline)
    statistics = [name for name in STATISTICS if any(each.late_mean(name) is not None for each in finished)]
    figures = {
        "final": finished and _final(finished, baseline),
        "grids": any(each.variant.settings[:-1] for each in finished) and _grids(outcomes, baseline),
        "search": finished and any(len(each.search) > 1 for each in outcomes) and _search(panels),
        "training": finished and _losses(panels, "training loss, smoothed", {"loss": "-"}),
        "validation": finished and _losses(panels, "validation loss", {"val_loss": "-", "val_loss_at_y": "--"}),
        "updates": statistics and _updates(panels, statistics),
        "layers": statistics and _layers(panels, statistics, finished[0].layers),
    }
    for name, figure in figures.items():
        (folder / f"{name}.png").unlink(missing_ok=True)  # an earlier report's must not pass for this one's
        if isinstance(figure, Figure):
            figure.savefig(folder / f"{name}.png", dpi=110)
    return [name for name, figure in figures.items() if figure]


def _panels(outcomes: Sequence[VariantOutcome], baseline: VariantOutcome) -> Panels:
    """Sort the outcomes into panels. The baseline is in every one, in black."""
    rows = [row for grid in grids_of(outcomes).values() for row in grid]
    others = [each for each in outcomes if not each.variant.settings[:-1] and each is not baseline]
    named = {"": [(each.label, each) for each in others]} if others or not rows else {}
    for row in rows:
        title = " ".join([row[0].variant.family, *row[0].variant.settings[:-1]])
        named[title] = [(each.variant.settings[-1], each) for each in row]
    return {
        title: [
            _Series(baseline.label, baseline, "black"),
            *(_Series(name, each, f"C{n}") for n, (name, each) in enumerate(members) if each is not baseline),
        ]
        for title, members in named.items()
    }


def _final(outcomes: Sequence[VariantOutcome], baseline: VariantOutcome) -> Figure:
    ranked = sorted(outcomes, key=lambda each: each.standing, reverse=True)
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    for place, outcome in enumerate(ranked):
        axes.plot(outcome.losses, [place] * len(outcome.losses), "o", color="C0", alpha=0.5)
        axes.plot(np.mean(outcome.losses), place, "|", color="black", markersize=12)
    if baseline.mean is not None:
        axes.axvline(baseline.mean, color="black", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(ranked)), [_literal(each.label) for each in ranked])
    axes.set(xlabel=f"{_LOSS}: each seed, and their mean", ylim=(-0.6, len(ranked) - 0.4))
    axes.grid(alpha=0.3)
    return figure


def _grids(outcomes: Sequence[VariantOutcome], baseline: VariantOutcome) -> Figure:
    grids = grids_of(outcomes)
    figure, all_axes = _figure(len(grids))
    for axes, (family, rows) in zip(all_axes, grids.items(), strict=True):
        for number, column in enumerate(zip(*rows, strict=True)):
            means = _with_gaps(each.mean for each in column)
            spreads = [each.spread or 0 for each in column]
            axes.errorbar(range(len(rows)), means, spreads, color=f"C{number}", marker="o", capsize=3)
        axes.set_xticks(range(len(rows)), [_literal("\n".join(row[0].variant.settings[:-1])) for row in rows])
        axes.set(title=_literal(family), ylabel=f"{_LOSS} ± s.d.")
        keys = [(each.variant.settings[-1], {"color": f"C{number}"}) for number, each in enumerate(rows[0])]
        if baseline.mean is not None:
            axes.axhline(baseline.mean, color="black", linestyle=":")
            keys.append((baseline.label, {"color": "black", "linestyle": ":"}))
        _legend(axes, keys)
    return figure


def _search(panels: Panels) -> Figure:
    figure, all_axes = _figure(len(panels), share_y=True)
    for axes, series in _titled(all_axes, panels):
        for _, outcome, color in series:
            rates = [run.lr for run in outcome.search]
            axes.plot(rates, _with_gaps(run.val_loss for run in outcome.search), ".-", color=color)
            if outcome.lr is not None:
                axes.plot(outcome.lr, outcome.losses[0], "*", color=color, markersize=11)
        axes.set(xscale="log", xlabel="learning rate", ylabel=f"{_LOSS}, first seed")
        rates = sorted({run.lr for each in series for run in each.outcome.search})
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        axes.minorticks_off()
    return figure


def _losses(panels: Panels, title: str, styles: dict[str, str]) -> Figure:
    figure, all_axes = _figure(len(panels), share_y=True)
    outcomes = [each.outcome for series in panels.values() for each in series]
    has_y = "val_loss_at_y" in styles and any(each.curve("val_loss_at_y") for each in outcomes)
    late: list[float] = []
    for axes, series in _titled(all_axes, panels, "Schedule-Free at y" if has_y else None):
        for _, outcome, color in series:
            for name, style in styles.items():
                smooth = _smoothed if name == "loss" else dict
                curve = smooth(outcome.curve(name))
                _draw(axes, curve, color=color, linestyle=style)
                if len(outcome.finals) > 1 and style == "-":
                    low, high = (list(smooth(outcome.curve(name, over)).values()) for over in (min, max))
                    axes.fill_between(list(curve), low, high, color=color, alpha=0.2, linewidth=0)
                late += list(curve.values())[len(curve) // 5 :]
        axes.set(ylabel=title)
    # The first fifth of a run would squeeze all that differs into the bottom of the plot.
    margin = 0.04 * (max(late) - min(late)) or 0.01
    all_axes[0].set_ylim(min(late) - margin, max(late) + margin)
    return figure


def _updates(panels: Panels, statistics: Sequence[str]) -> Figure:
    figure, cells = _statistics_figure(panels, statistics)
    for axes, series, name in cells:
        for _, outcome, color in series:
            _draw(axes, outcome.curve(name), color=color)
    # A schedule that falls to zero would stretch a logarithmic axis over many empty decades.
    outcomes = [each.outcome for series in panels.values() for each in series]
    for axes, _, name in cells:
        if axes.get_yscale() == "log":
            least = min(filter(None, (each.late_mean(name) for each in outcomes)))
            axes.set_ylim(bottom=max(axes.get_ylim()[0], least / 5))
    return figure


def _layers(panels: Panels, statistics: Sequence[str], layers: Sequence[str]) -> Figure:
    figure, cells = _statistics_figure(panels, statistics)
    names = [_literal(layer.removeprefix("model.")) for layer in layers]
    every = -(-len(layers) // 16)
    for axes, series, name in cells:
        for _, outcome, color in series:
            axes.plot(_with_gaps(outcome.late_mean(f"{name}/{layer}") for layer in layers), ".-", color=color)
        axes.set_xticks(range(0, len(layers), every), names[::every], rotation=30, ha="right", fontsize="small")
    return figure


def _statistics_figure(
    panels: Panels, statistics: Sequence[str]
) -> tuple[Figure, list[tuple[Axes, list[_Series], str]]]:
    """Return axes for each statistic in each panel. Several panels take a row each, and share their scales."""
    columns = len(statistics) if len(panels) > 1 else _MOST_COLUMNS
    figure, all_axes = _figure(len(panels) * len(statistics), columns=columns)
    count, cells = len(statistics), []
    for row, (first, series) in enumerate(_titled(all_axes[::count], panels)):
        for column, name in enumerate(statistics):
            axes = all_axes[row * count + column]
            axes.set(title=first.get_title(), ylabel=STATISTICS[name])
            if name in _LOGARITHMIC and any(each.outcome.late_mean(name) for each in series):
                axes.set_yscale("log")
            if row:
                axes.sharey(all_axes[column])
            cells.append((axes, series, name))
    return figure, cells


def _figure(count: int, *, columns: int = _MOST_COLUMNS, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(8, 5) if count == 1 else (5.2 * columns, 3.8 * rows), layout="constrained")
    all_axes: list[Axes] = []
    for place in range(1, count + 1):
        all_axes.append(figure.add_subplot(rows, columns, place, sharey=all_axes[0] if share_y and all_axes else None))
        all_axes[-1].grid(alpha=0.3)
    return figure, all_axes


def _titled(
    all_axes: Sequence[Axes], panels: Panels, dashed: str | None = None
) -> Iterator[tuple[Axes, list[_Series]]]:
    for axes, (title, series) in zip(all_axes, panels.items(), strict=True):
        axes.set_title(_literal(title))
        keys: list[tuple[str, dict[str, Any]]] = [
            (name if outcome.finals else f"{name} (diverged)", {"color": color}) for name, outcome, color in series
        ]
        if dashed:
            keys.append((dashed, {"color": "gray", "linestyle": "--"}))
        _legend(axes, keys, above=len(panels) == 1)
        yield axes, series


def _legend(axes: Axes, keys: Sequence[tuple[str, dict[str, Any]]], *, above: bool = False) -> None:
    """Add a legend. `above` puts it over the whole figure, where it hides nothing."""
    handles, names = [Line2D([], [], **style) for _, style in keys], [_literal(name) for name, _ in keys]
    if above:
        axes.figure.legend(handles, names, fontsize="small", loc="outside upper center", ncols=3, frameon=False)
    else:
        axes.legend(handles, names, fontsize="small", framealpha=0.6)


def _draw(axes: Axes, curve: Curve, **style: Any) -> None:
    axes.plot(list(curve), list(curve.values()), linewidth=1.2, marker="." if len(curve) == 1 else None, **style)
    axes.set_xlabel("tokens")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _smoothed(curve: Curve) -> Curve:
    """Return the mean of each twentieth of the run."""
    if not curve:
        return curve
    stretches = np.array_split(np.array(list(curve.items())), min(20, len(curve)))
    return {round(each[:, 0].mean()): each[:, 1].mean() for each in stretches}


def _with_gaps(values: Iterable[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _literal(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would read a formula."""
    return text.replace("$", r"\$")
