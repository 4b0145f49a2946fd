"""What a run shows and writes: a progress bar, metrics.jsonl, train.log, trackers and a plot."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from tqdm import tqdm

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig

METRICS = "metrics.jsonl"
TIMINGS = ("tokens_per_second", "mfu", "peak_memory_gib")  # all else is the same in a repeat of a run

log = logging.getLogger(__name__)


class _AboveProgressBar(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=self.stream)


@contextlib.contextmanager
def logging_to(folder: Path) -> Iterator[None]:
    """Send rank 0's messages to the terminal and to train.log."""
    logger = logging.getLogger(__package__)
    handlers: list[logging.Handler] = [logging.NullHandler()]
    if cluster.rank() == 0:
        handlers = [_AboveProgressBar(), logging.FileHandler(folder / "train.log", encoding="utf-8")]
        handlers[1].setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    earlier = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = handlers, False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = earlier
        for handler in handlers:
            handler.close()


def read_metrics(output_dir: str | Path) -> list[dict[str, Any]]:
    with Path(output_dir, METRICS).open("rb") as file:
        return [json.loads(line) for line in file]


def cut_metrics(path: Path, step: int) -> None:
    """Drop what follows `step`, with any line that a kill left unfinished."""
    kept = 0
    with path.open("a+b") as file, contextlib.suppress(ValueError):
        file.seek(0)
        try:
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                kept += len(line)
        finally:
            file.truncate(kept)


class Report(contextlib.ExitStack):
    """Only rank 0 writes."""

    def __init__(self, config: TrainConfig, accelerator: Accelerator, first_step: int) -> None:
        super().__init__()
        self._folder, self._accelerator = Path(config.output_dir), accelerator
        self._is_main = cluster.rank() == 0
        self._shown: dict[str, str] = {}
        if not self._is_main:
            return
        cut_metrics(self._folder / METRICS, first_step)
        self._file = self.enter_context((self._folder / METRICS).open("a", encoding="utf-8", buffering=1))
        # In a log file, a bar is redrawn rarely.
        interval = 0.2 if os.isatty(2) else 30
        self._bar = self.enter_context(
            tqdm(total=config.steps, initial=first_step, unit="step", mininterval=interval, maxinterval=interval)
        )
        accelerator.init_trackers(self._folder.resolve().name, _flattened(asdict(config)))
        for tracker in accelerator.trackers:
            self.callback(tracker.finish)

    def write(self, metrics: dict[str, Any]) -> None:
        if not self._is_main:
            return
        finite = {key: value for key, value in metrics.items() if _is_finite(value)}
        self._file.write(json.dumps({key: finite.get(key) for key in metrics}) + "\n")  # JSON has no NaN
        self._accelerator.log(finite, step=metrics["step"])
        if metrics.get("skipped"):
            log.warning("step %d: skipped, because its gradient is not finite", metrics["step"])
        if "val_loss" in metrics:
            log.info("step %(step)d: loss %(loss).4f, validation loss %(val_loss).4f", metrics)
        self._shown |= {key: f"{metrics[key]:.3f}" for key in ("loss", "val_loss") if key in metrics}
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update()

    def sync(self) -> None:
        """Put the metrics on disk, so that no checkpoint is ahead of them after a power cut."""
        if self._is_main:
            os.fsync(self._file.fileno())


def _is_finite(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and not math.isfinite(value))


def _flattened(options: dict[str, Any]) -> dict[str, Any]:
    """Dotted names and plain values, which is what TensorBoard takes."""
    return {name: value if isinstance(value, int | float) else str(value) for name, value in dotted(options).items()}


def dotted(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in options.items():
        flat.update(dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat


def plot_losses(folder: Path) -> None:
    from matplotlib.figure import Figure

    records = read_metrics(folder)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    names = dict.fromkeys(name for record in records for name in record if name.startswith("val_loss"))
    for name in ["loss", *names]:
        points = [(record["step"], record[name]) for record in records if record.get(name) is not None]
        style: dict[str, Any] = {"linewidth": 0.8, "alpha": 0.6} if name == "loss" else {"marker": "."}
        axes.plot(*zip(*points, strict=True), label=name.replace("$", r"\$"), **style)
    axes.set(xlabel="step", ylabel="cross-entropy (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(folder / "loss.png", dpi=130)
