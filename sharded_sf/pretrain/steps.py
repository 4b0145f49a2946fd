"""The training loop: each step, and the validation, logging and saving that follow it."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from sharded_sf.pretrain.checkpoints import Checkpoints, Progress
from sharded_sf.pretrain.data.batches import TokenBatch
from sharded_sf.pretrain.errors import DataError, DivergedError
from sharded_sf.pretrain.exports import Exports
from sharded_sf.pretrain.outcome import StepOutcome
from sharded_sf.pretrain.report import Report
from sharded_sf.pretrain.run import TrainingRun
from sharded_sf.pretrain.speed import Speedometer
from sharded_sf.pretrain.stopping import StopRequest
from sharded_sf.pretrain.watchdog import watchdog
from sharded_sf.ranks import Ranks


class Observer:
    """Subclass this to watch a run. Every rank calls each method, so they may use collectives.

    With an observer, the host waits for the device after every step.
    """

    def on_start(self, run: TrainingRun, step: int) -> None:
        """Override this to act once the model is built, and resumed if `step` is not 0."""

    def on_step(self, run: TrainingRun, metrics: dict[str, Any]) -> None:
        """Override this to act after each step and its validation. What rank 0 adds to `metrics` is logged."""

    def may_stop_after(self, step: int) -> bool:
        """Return False to put a requested stop, or a save by elapsed time, off by a step. All ranks must agree."""
        return True


class _Requests(NamedTuple):
    """What any rank has noticed since the last step."""

    stop: bool
    save: bool
    write_has_ended: bool
    export_has_ended: bool

    def merged(self, other: "_Requests") -> "_Requests":
        return _Requests(*map(max, self, other))


@dataclass(kw_only=True)
class _QueuedStep:
    """A step that the device has been given, and that has not been logged."""

    batch: TokenBatch
    outcome: StepOutcome
    metrics: dict[str, Any]
    is_last: bool
    requests: _Requests


class StepLoop:
    """Takes a run from its progress to its end, or to a requested stop. Every rank does so.

    Most steps are followed by nothing but a line of metrics. Such a step is logged only when the next one's forward and
    backward passes are queued, so the device never runs out of work.
    """

    def __init__(
        self,
        run: TrainingRun,
        progress: Progress,
        checkpoints: Checkpoints,
        exports: Exports,
        report: Report,
        stop: StopRequest,
        observer: Observer | None,
    ) -> None:
        self._run, self._config, self._progress = run, run.config, progress
        self._checkpoints, self._exports, self._report = checkpoints, exports, report
        self._stop, self._observer = stop, observer
        self._unlogged: _QueuedStep | None = None
        if observer:
            observer.on_start(run, progress.step)
        self._speedometer = Speedometer(run.config, run.engine.module, run.parallel.device)

    def take_all(self) -> bool:
        """Take steps until the run ends or is stopped.

        Return whether the run reached its end. Either way, its last step is being saved.
        """
        progress, last_step = self._progress, self._run.last_step
        batches = self._run.data.batches(progress.batch, progress.position)
        remaining = islice(batches, None if last_step is None else last_step - progress.step)
        try:
            for step, (batch, waited, is_last) in enumerate(_with_waits(remaining), progress.step + 1):
                if self._take(step, batch, waited, is_last).stop and not is_last:
                    return False
        except DataError as error:
            if error.on_every_rank:
                self._conclude()
                self._save()
                self._checkpoints.wait()
            raise
        finally:
            batches.close()
        if progress.step == 0:
            raise DataError("the data cannot fill one batch")
        self._save()
        return True

    def _take(self, step: int, batch: TokenBatch, waited: float, is_last: bool) -> _Requests:
        with watchdog(self._config.timeout_seconds):
            requests = self._requests(step)
            loss = self._run.take_gradient(step, batch.tokens)
        self._conclude()
        with watchdog(self._config.timeout_seconds):
            outcome, metrics = self._run.update(step, loss)
        metrics["data_wait_seconds"] = waited
        self._unlogged = _QueuedStep(batch=batch, outcome=outcome, metrics=metrics, is_last=is_last, requests=requests)
        if is_last or requests.stop or requests.save or self._needs_the_weights_of(step):
            self._conclude()
        return requests

    def _requests(self, step: int) -> _Requests:
        checkpoints = self._checkpoints
        own = bool(self._stop), checkpoints.is_overdue(), checkpoints.write_has_ended(), self._exports.has_ended()
        requests = Ranks().all_reduce(_Requests(*own), _Requests.merged)
        if (requests.stop or requests.save) and self._observer and not self._observer.may_stop_after(step):
            return requests._replace(stop=False, save=False)
        return requests

    def _needs_the_weights_of(self, step: int) -> bool:
        config = self._config
        is_due = any(_is_due(step, every) for every in (config.validate_every, config.save_every, config.export_every))
        return is_due or self._observer is not None or self._run.estimates_hessian_before(step + 1)

    def _conclude(self) -> None:
        """Wait for the step that has not been logged, if there is one, and do all that follows it."""
        queued, self._unlogged = self._unlogged, None
        if queued is None:
            return
        leaves_a_model = queued.is_last or (queued.requests.stop and self._config.is_endless)
        with watchdog(self._config.timeout_seconds):
            metrics = self._log(queued, leaves_a_model)
        if queued.requests.write_has_ended:
            self._checkpoints.wait()
        if cause := self._divergence(metrics):
            self._checkpoints.wait()
            raise DivergedError(f"the run diverged at step {self._progress.step}: {cause}")
        if queued.requests.export_has_ended:
            self._exports.wait()
        was_taken = not self._progress.skipped_in_a_row
        if was_taken:
            self._checkpoints.note_finite_loss(metrics["loss"])
        self._save_if_due(queued, was_taken)
        if leaves_a_model and was_taken:
            self._checkpoints.note_finite_loss(metrics["val_loss"])  # no later step will try these weights

    def _log(self, queued: _QueuedStep, leaves_a_model: bool) -> dict[str, Any]:
        progress, batch = self._progress, queued.batch
        grad_norm, loss = queued.outcome.read()
        progress.advance(batch, batch.size, skipped=not math.isfinite(grad_norm))
        metrics = {"step": progress.step, "loss": loss, "grad_norm": grad_norm, **queued.metrics}
        if progress.skipped_in_a_row:
            metrics.pop("c", None)
            metrics["skipped"] = True
        metrics |= {"batch": progress.batch, "tokens": progress.tokens}
        metrics |= self._speedometer.read(batch.size, queued.outcome.finished)
        validates = leaves_a_model or _is_due(progress.step, self._config.validate_every)
        if validates:
            metrics |= self._run.validate()
        if self._observer:
            self._observer.on_step(self._run, metrics)
        if validates or self._observer:
            self._speedometer.restart()
        self._report.write(metrics)
        return metrics

    def _divergence(self, metrics: dict[str, Any]) -> str | None:
        if (skipped := self._progress.skipped_in_a_row) >= self._config.max_skipped_steps:
            return f"the gradient has not been finite for {skipped} steps"
        if not math.isfinite(metrics.get("val_loss", 0)):
            return "the validation loss is not finite"
        return None

    def _save_if_due(self, queued: _QueuedStep, was_taken: bool) -> None:
        config, step = self._config, self._progress.step
        is_routine = was_taken and (queued.requests.save or _is_due(step, config.save_every))
        saving = is_routine or queued.requests.stop or queued.is_last or _is_due(step, config.keep_every)
        if _is_due(step, config.export_every):
            self._report.sync()
            self._exports.begin(self._progress, with_checkpoint=saving)
        elif saving:
            self._save()

    def _save(self) -> None:
        self._report.sync()
        self._checkpoints.save(self._progress)


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _with_waits(batches: Iterator[TokenBatch]) -> Iterator[tuple[TokenBatch, float, bool]]:
    """Yield each batch, the seconds spent waiting for data before its step, and whether it is the last."""
    started = time.perf_counter()
    batch = next(batches, None)
    while batch is not None:
        upcoming = next(batches, None)
        yield batch, time.perf_counter() - started, upcoming is None
        batch, started = upcoming, time.perf_counter()
