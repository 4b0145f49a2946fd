"""What a study adds to a run's metrics. They go into metrics.jsonl, and so they resume with the run."""

from typing import Any

from sharded_sf.optim import ScheduleFree
from sharded_sf.pretrain.loop import Observer
from sharded_sf.pretrain.run import TrainingRun
from sharded_sf.study.statistics import Snapshot, UpdateMeter


class Recorder(Observer):
    def __init__(self, statistics_every: int) -> None:
        self._every = statistics_every
        self._snapshots: list[Snapshot] = []
        self._at_the_start: dict[str, float] = {}

    def on_start(self, run: TrainingRun, step: int) -> None:
        self._meter = UpdateMeter(run.engine)
        if step == 0:
            self._at_the_start = {"initial_val_loss": run.validate(averaged=False)["val_loss"]}
        self._prepare_after(step)

    def on_step(self, run: TrainingRun, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        if step == 1:
            metrics |= self._at_the_start
        if step % self._every == 0:
            metrics |= self._meter.measure(self._snapshots)
            self._snapshots.clear()
        self._prepare_after(step)
        if "val_loss" in metrics:
            metrics |= self._meter.size()
            if isinstance(run.optimizer, ScheduleFree):
                metrics["val_loss_at_y"] = run.validate(averaged=False)["val_loss"]

    def may_stop_after(self, step: int) -> bool:
        # A checkpoint holds the weights, but not the update that the next step's cosine needs.
        return self._steps_to_go(step) > 1

    def _prepare_after(self, step: int) -> None:
        if self._steps_to_go(step) <= 2:
            self._snapshots.append(self._meter.snapshot())

    def _steps_to_go(self, step: int) -> int:
        return self._every - step % self._every
