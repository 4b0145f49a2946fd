"""Draw the README's chart from a Muon study: `python -m benchmarks.muon_chart REPORT/curves.csv PICTURE.png`."""

import csv
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

STYLES = {
    "AdamW": {"label": "AdamW, three runs that decay to their ends", "color": "0.5"},
    "Muon": {"label": "Muon, three runs that decay to their ends", "color": "C1"},
    "RefinedSFMuon": {"label": "RefinedSFMuon, one run with no schedule", "color": "C0", "linewidth": 2.5},
}


def main(curves, picture):
    losses = defaultdict(lambda: defaultdict(list))  # by label, and then by millions of tokens; one for each seed
    for row in csv.DictReader(Path(curves).read_text(encoding="utf-8").splitlines()):
        if row["val_loss"]:
            losses[row["label"]][int(row["tokens"]) / 1e6].append(float(row["val_loss"]))
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, lines = figure.subplots(), {}
    for label, curve in losses.items():
        method, means = label.split()[0], [fmean(seeds) for seeds in curve.values()]
        (lines[method],) = axes.plot(list(curve), means, marker="o", markevery=[-1], **STYLES[method])
    lowest = min(min(line.get_ydata()) for line in axes.lines)
    axes.set(xlabel="millions of tokens", ylabel="validation loss", ylim=(lowest - 0.1, lowest + 1.5))
    axes.legend(handles=list(lines.values()), frameon=False)
    axes.grid(alpha=0.3)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
