"""The training loop."""

import logging
import math
import sys
from itertools import chain, islice, pairwise
from typing import Any

import sharded_sf
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.checkpoints import Checkpoints, Progress
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import DataError, DivergedError, TrainingError
from sharded_sf.pretrain.output import OutputFolder
from sharded_sf.pretrain.parallel import accelerator_for
from sharded_sf.pretrain.report import Report, logging_to, plot_losses
from sharded_sf.pretrain.run import Run
from sharded_sf.pretrain.speed import Speedometer
from sharded_sf.pretrain.stopping import StopRequest, deferring_signals

log = logging.getLogger(__name__)


class Observer:
    """Subclass this to watch a run. Every rank calls each method, so they may use collectives."""

    def on_start(self, run: Run, step: int) -> None:
        """The model is built, and resumed if `step` is not 0."""

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        """A step, and its validation if one was due, is done. What rank 0 adds to `metrics` is logged."""

    def may_stop_after(self, step: int) -> bool:
        """False puts a requested stop off by a step. Every rank must give the same answer."""
        return True


def train(config: TrainConfig, observer: Observer | None = None) -> None:
    """Train to `config.steps`, from the newest checkpoint in `config.output_dir`, and export x.

    Every rank calls this, as often as it likes. A run that stops early raises `Interrupted`, or a
    `TrainingError` such as `DivergedError`, on every rank.
    """
    stop = StopRequest(config.time_limit_minutes)
    cluster.join(config.timeout_seconds)
    folder = OutputFolder(config)
    with deferring_signals(), accelerator_for(config) as accelerator, folder.claimed(), logging_to(folder.path):
        run = Run(config, accelerator)
        log.info("Training %s", run)
        checkpoints = Checkpoints(run, folder)
        progress = checkpoints.resume()
        try:
            with Report(config, accelerator, progress.step) as report:
                finished = _train_steps(run, progress, checkpoints, report, stop, observer or Observer())
            checkpoints.wait()
            if not finished:
                raise stop.granted(progress.step)
            checkpoints.export()
        except sharded_sf.CheckpointError as error:
            raise TrainingError(f"cannot save: {error}") from error
        cluster.on_main(lambda: plot_losses(folder.path))
        log.info("Finished at step %d. The model is in %s", progress.step, folder.model)
        if config.sample_tokens:
            _show(run.sample())


def _train_steps(
    run: Run, progress: Progress, checkpoints: Checkpoints, report: Report, stop: StopRequest, observer: Observer
) -> bool:
    """Returns whether the run reached its end. Either way, its last step is being saved."""
    config = run.config
    observer.on_start(run, progress.step)
    speedometer = Speedometer(config, run.engine.module, run.parallel.device)

    def save() -> None:
        report.sync()
        checkpoints.save(progress)

    batches = run.data.batches(progress.batch, progress.position)
    remaining = chain(islice(batches, config.steps - progress.step), [None])
    try:
        for batch, upcoming in pairwise(remaining):
            assert batch is not None
            with cluster.watchdog(config.timeout_seconds):
                flags = [bool(stop), checkpoints.write_has_ended()]
                metrics, (stopping, write_ended) = run.step(progress.step + 1, batch.tokens, flags)
                progress.advance(batch, batch.size, skipped="skipped" in metrics)
                metrics |= {"batch": progress.batch, "tokens": progress.tokens, **speedometer.read(batch.size)}
                if progress.step % config.validate_every == 0 or upcoming is None:
                    metrics |= run.validate()
                observer.on_step(run, metrics)
                speedometer.restart()
                report.write(metrics)

            if write_ended:
                checkpoints.wait()
            if cause := _divergence(config, progress, metrics):
                checkpoints.wait()
                raise DivergedError(f"the run diverged at step {progress.step}: {cause}")
            if stopping and upcoming is not None and observer.may_stop_after(progress.step):
                save()
                return False
            if progress.step % config.save_every == 0 and not progress.skipped_in_a_row:
                save()
    except DataError as error:
        if error.on_every_rank:
            save()
            checkpoints.wait()
        raise
    finally:
        batches.close()
    if progress.step == 0:
        raise DataError("the data cannot fill one batch")
    save()
    return True


def _divergence(config: TrainConfig, progress: Progress, metrics: dict[str, Any]) -> str | None:
    if progress.skipped_in_a_row >= config.max_skipped_steps:
        return f"the gradient has not been finite for {progress.skipped_in_a_row} steps"
    if not math.isfinite(metrics.get("val_loss", 0)):
        return "the validation loss is not finite"
    return None


def _show(sample: str) -> None:
    if cluster.rank() == 0:
        # A young model draws control characters too, which a terminal would obey.
        printable = "".join(each if each.isprintable() or each in "\n\t" else "?" for each in sample)
        encoding = sys.stdout.encoding or "utf-8"
        print(f"A sample from the model:\n{printable.encode(encoding, 'replace').decode(encoding)}", flush=True)
