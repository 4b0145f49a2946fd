"""What a run shows and writes: a progress bar, metrics.jsonl, train.log and trackers."""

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
from sharded_sf.pretrain.errors import ConfigError, writing_to
from sharded_sf.pretrain.metrics import records_in
from sharded_sf.pretrain.output import METRICS

# Every other metric is the same in a repeat of a run.
TIMINGS = ("tokens_per_second", "mfu", "peak_memory_gib", "data_wait_seconds")

log = logging.getLogger(__name__)


class _AboveProgressBar(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=self.stream)


@contextlib.contextmanager
def logging_to(folder: Path) -> Iterator[None]:
    """Send rank 0's messages to the terminal and to train.log."""
    logger = logging.getLogger(__package__)
    handlers: list[logging.Handler] = [logging.NullHandler()]

    def open_log() -> None:
        with writing_to(folder / "train.log", ConfigError):
            handlers[:] = [_AboveProgressBar(), logging.FileHandler(folder / "train.log", encoding="utf-8")]
        handlers[1].setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    cluster.on_main(open_log)
    earlier = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = handlers, False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = earlier
        for handler in handlers:
            _close(handler)


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # closing repeats a write that has failed, and would hide that error
        file.close()


def read_metrics(output_dir: str | Path) -> list[dict[str, Any]]:
    """Return the record of each step in a run's metrics.jsonl. Lines that hold none are passed over."""
    return list(records_in(Path(output_dir, METRICS).resolve(strict=True)))


class Report(contextlib.ExitStack):
    """Shows a run's progress, and writes its metrics. Only rank 0 writes."""

    def __init__(self, config: TrainConfig, accelerator: Accelerator, first_step: int, last_step: int | None) -> None:
        super().__init__()
        self._folder, self._accelerator = Path(config.output_dir), accelerator
        self._is_main = cluster.rank() == 0
        self._shown: dict[str, str] = {}
        if not self._is_main:
            return
        self._file = (self._folder / METRICS).open("a", encoding="utf-8", buffering=1)
        self.callback(_close, self._file)
        # In a log file, a bar is redrawn rarely.
        interval = 0.2 if os.isatty(2) else 30
        self._bar = self.enter_context(
            tqdm(total=last_step, initial=first_step, unit="step", mininterval=interval, maxinterval=interval)
        )
        accelerator.init_trackers(self._folder.resolve().name, _flattened(asdict(config)))
        for tracker in accelerator.trackers:
            self.callback(tracker.finish)

    def write(self, metrics: dict[str, Any]) -> None:
        if not self._is_main:
            return
        finite = {key: value for key, value in metrics.items() if _is_finite(value)}
        with writing_to(self._file.name):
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
            with writing_to(self._file.name):
                os.fsync(self._file.fileno())


def _is_finite(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and not math.isfinite(value))


def _flattened(options: dict[str, Any]) -> dict[str, Any]:
    """Return dotted names and plain values, which is what TensorBoard takes."""
    return {name: value if isinstance(value, int | float) else str(value) for name, value in dotted(options).items()}


def dotted(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in options.items():
        flat.update(dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat
