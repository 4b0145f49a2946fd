"""The Markdown report."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sharded_sf.format.describe import printable
from sharded_sf.study.config import Study
from sharded_sf.study.plots import write_plots
from sharded_sf.study.results import VariantOutcome, edge_of, grids_of
from sharded_sf.study.statistics import STATISTICS
from sharded_sf.study.tables import summary_row, write_tables

_NOTHING = "–"
_EDGE_NOTE = "† The best {} is at the edge of those tried, so a better one may lie beyond."


def write_report(study: Study, outcomes: Sequence[VariantOutcome], conditions: dict[str, Any]) -> Path:
    """Write report.md, its plots and the CSV files, and nothing that an earlier report left."""
    folder = Path(study.output_dir, "report")
    folder.mkdir(exist_ok=True)
    baseline = next(each for each in outcomes if each.label == study.baseline_label)
    write_tables(folder, outcomes, baseline)
    plots = write_plots(folder, outcomes, baseline)

    def picture(name: str) -> list[str]:
        return [f"![{name}]({name}.png)"] if name in plots else []

    blocks = [
        f"# {as_text(study.title)}",
        *map(as_text, study.description.strip().splitlines()),
        _scale(study, outcomes, conditions),
        "## Final validation loss",
        *_summary(outcomes, baseline),
        *picture("final"),
        *_targets(study, outcomes),
        *_grids(outcomes),
        *picture("grids"),
        *_search(study, outcomes),
        *picture("search"),
        *_divergences(outcomes),
        "## Curves",
        "Each is the mean over the seeds at the best rate, in a band from the best seed to the worst. "
        "Schedule-Free trains at y, and its result is x.",
        *picture("training"),
        *picture("validation"),
        *_updates(outcomes),
        *picture("updates"),
        *picture("layers"),
        "## Data",
        ", ".join(f"[{name}.csv]({name}.csv)" for name in ("summary", "runs", "curves", "updates")),
    ]
    path = folder / "report.md"
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")
    return path


def as_text(text: str) -> str:
    """Escape text so that Markdown shows it as it is: no markup, link, HTML, formula or end of a cell."""
    inline = r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    escaped = re.sub(inline, r"\\\g<0>", printable(text).strip())
    return re.sub(r"^(\d+(?=[.)])|(?=[-+=]))", r"\1\\", escaped)  # these would start a list or a rule


def _scale(study: Study, outcomes: Sequence[VariantOutcome], conditions: dict[str, Any]) -> str:
    train = study.train
    ends = (run.records[-1] for each in outcomes for run in each.finals)
    last = max(ends, key=lambda record: record["step"], default={})
    steps, size = last.get("step", train.steps or 0), f" of {last['parameters']:,} parameters" if last else ""
    data = ", ".join(source.name or source.path or "Python's standard library" for source in train.data.mix)
    sequences = ", then ".join(f"{tokens // train.context:,}" for tokens in train.batch_sizes)
    facts = {
        "Model": f"{conditions['model.model_type']}{size}",
        "Data": data,
        "A run": f"{steps:,} steps of {sequences} sequences of {train.context:,} tokens, "
        f"{train.tokens_in_steps(steps):,} tokens in all",
        "Seeds": ", ".join(map(str, study.seeds)),
        "Launch": "{} × {}, {}, {}".format(
            *(conditions[f"launch.{name}"] for name in ("ranks", "device", "engine", "precision"))
        ),
    }
    return "\n".join(f"- {name}: {as_text(fact)}" for name, fact in facts.items())


def _summary(outcomes: Sequence[VariantOutcome], baseline: VariantOutcome) -> Iterator[str]:
    rows = []
    for outcome in sorted(outcomes, key=lambda each: each.standing):
        row = summary_row(outcome, baseline)
        if not outcome.finals:
            rows.append([as_text(outcome.label), _NOTHING, _loss(outcome), *[_NOTHING] * 4])
            continue
        rows.append(
            [
                as_text(outcome.label),
                f"{outcome.lr:g}{' †' if outcome.lr_edge else ''}",
                _loss(outcome),
                f"{row['val_loss_min']:.4f} to {row['val_loss_max']:.4f}" if len(outcome.losses) > 1 else _NOTHING,
                _number(row["tokens_to_baseline"], ",", "not reached" if baseline.finals else _NOTHING),
                f"{1000 * row['step_seconds']:,.1f}",
                f"{row['state_bytes']:,} ({row['state_bytes'] / row['parameters']:.3g})",
            ]
        )
    header = ["Optimizer", "lr", "Loss ± s.d.", "Range", "Tokens to target", "ms a step", "State bytes (a parameter)"]
    yield _table(header, rows)
    target = _number(baseline.mean, ".4f", "but it diverged")
    yield f"The target is the mean final loss of {as_text(baseline.label)}, {target}."
    if any(outcome.lr_edge for outcome in outcomes):
        yield _EDGE_NOTE.format("learning rate")


def _targets(study: Study, outcomes: Sequence[VariantOutcome]) -> Iterator[str]:
    targets = [each for each in outcomes if each.label in (study.baseline_label, *study.targets) and each.finals]
    if not study.targets or not targets:
        return
    rows = []
    for outcome in outcomes:
        cells = []
        for target in targets:
            tokens, needed = target.finals[0].records[-1]["tokens"], outcome.tokens_to_reach(target.mean or 0)
            loss = outcome.curve("val_loss").get(tokens)
            gap = "" if loss is None else f" ({loss - (target.mean or 0):+.3f})"
            cells.append(("not reached" if needed is None else f"{needed / tokens:.2f}") + gap)
        rows.append([as_text(outcome.label), *cells])
    yield "## Tokens to each baseline's loss"
    yield (
        "The tokens needed to reach a baseline's mean final loss, as a share of that baseline's own. "
        "In brackets, how much higher the loss is after as many tokens as the baseline had."
    )
    yield _table(["Optimizer", *(as_text(target.label) for target in targets)], rows)


def _loss(outcome: VariantOutcome) -> str:
    if outcome.mean is None:
        return "diverged"
    spread = "" if outcome.spread is None else f" ± {outcome.spread:.4f}"
    lost = f" ({outcome.seeds_diverged} of {1 + len(outcome.repeats)} diverged)" if outcome.seeds_diverged else ""
    return f"{outcome.mean:.4f}{spread}{lost}"


def _grids(outcomes: Sequence[VariantOutcome]) -> Iterator[str]:
    for family, grid in grids_of(outcomes).items():
        setting = list(grid[0][0].variant.point)[-1]
        rows = []
        for row in grid:
            best = min(row, key=lambda each: each.standing)
            edge = edge_of(best.variant.point[setting], [each.variant.point[setting] for each in row])
            marked = f"**{_loss(best)}**{' †' if edge else ''}"
            cells = [marked if each is best and each.finals else _loss(each) for each in row]
            rows.append([as_text(" ".join(best.variant.settings[:-1])), *cells])
        yield f"## The grid of {as_text(family)}"
        yield "The final loss at each point's own best learning rate. The best of a row is bold."
        yield _table(["", *(as_text(each.variant.settings[-1]) for each in grid[0])], rows)
        if any(cell.endswith("†") for row in rows for cell in row[1:]):
            yield _EDGE_NOTE.format(as_text(setting))


def _search(study: Study, outcomes: Sequence[VariantOutcome]) -> Iterator[str]:
    searched = [outcome for outcome in outcomes if len(outcome.search) > 1]
    if not searched:
        return
    rows, rates = [], sorted({run.lr for outcome in searched for run in outcome.search})
    for outcome in searched:
        losses = {run.lr: _number(run.val_loss, ".4f", "diverged") for run in outcome.search}
        cells = (f"**{losses[lr]}**" if lr == outcome.lr else losses.get(lr, _NOTHING) for lr in rates)
        rows.append([as_text(outcome.label), *cells])
    yield "## Learning-rate search"
    yield f"The final loss on seed {study.seeds[0]}. The best rate, in bold, is the one that any other seeds use."
    yield _table(["Optimizer", *(f"{lr:g}" for lr in rates)], rows)


def _divergences(outcomes: Sequence[VariantOutcome]) -> Iterator[str]:
    lines = [
        f"- {as_text(outcome.label)}, lr {run.lr:g}, seed {run.seed}: {as_text(run.divergence)}"
        for outcome in outcomes
        for run in outcome.runs
        if run.divergence
    ]
    if lines:
        yield "## Runs that diverged"
        yield "\n".join(lines)


def _updates(outcomes: Sequence[VariantOutcome]) -> Iterator[str]:
    rows = [[as_text(each.label), *(_number(each.late_mean(name), ".3g") for name in STATISTICS)] for each in outcomes]
    yield "## Update statistics"
    yield "Means over the second half of training. An update is one step's change to the weights: y, in Schedule-Free."
    yield _table(["Optimizer", *STATISTICS.values()], rows)


def _number(value: float | None, form: str, otherwise: str = _NOTHING) -> str:
    return otherwise if value is None else format(value, form)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
