"""The training loop."""

import contextlib
import logging
import math
import sys
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

import sharded_sf
from sharded_sf.checkpoint.save import finish_saves
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.budget import describe_length, last_step
from sharded_sf.pretrain.checkpoints import Checkpoints, Progress
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.dry_run import dry_run
from sharded_sf.pretrain.errors import ConfigError, DataError, DivergedError, TrainingError
from sharded_sf.pretrain.exports import Exports
from sharded_sf.pretrain.ledger import Ledger
from sharded_sf.pretrain.output import OutputFolder
from sharded_sf.pretrain.parallel import accelerator_for
from sharded_sf.pretrain.preflight import Rehearsal, lack_of_room, room_needed
from sharded_sf.pretrain.report import Report, logging_to
from sharded_sf.pretrain.run import Run
from sharded_sf.pretrain.speed import Speedometer
from sharded_sf.pretrain.starting_point import candidates
from sharded_sf.pretrain.stopping import StopRequest, deferring_signals

log = logging.getLogger(__name__)


class Observer:
    """Subclass this to watch a run. Every rank calls each method, so they may use collectives."""

    def on_start(self, run: Run, step: int) -> None:
        """The model is built, and resumed if `step` is not 0."""

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        """A step, and its validation if one was due, is done. What rank 0 adds to `metrics` is logged."""

    def may_stop_after(self, step: int) -> bool:
        """False puts a requested stop, or a save by elapsed time, off by a step. All ranks must agree."""
        return True


def train(config: TrainConfig, observer: Observer | None = None) -> None:
    """Train to the end of the budget, from the newest checkpoint in `config.output_dir`, and export x.

    Every rank calls this, as often as it likes. A run that stops early raises `Interrupted`, or a
    `TrainingError` such as `DivergedError`, on every rank. A run with no budget exports x when it is
    stopped, and then raises `Interrupted`. With `config.dry_run`, it only checks and prints.
    """
    if config.dry_run:
        plan = dry_run(config)
        if cluster.rank() == 0:
            print(plan)
        return
    stop = StopRequest(config.time_limit_minutes)
    cluster.join(config.timeout_seconds)
    folder = OutputFolder(config)
    with deferring_signals(), accelerator_for(config) as accelerator, folder.claimed(), logging_to(folder.path):
        ledger = cluster.on_main(lambda: Ledger(folder))
        starts = cluster.on_main(lambda: candidates(folder, ledger))
        run = Run(config, accelerator)
        log.info("Training %s", run)
        checkpoints = Checkpoints(run, folder, ledger)
        progress = checkpoints.resume(starts)
        _require_saves_to_work(run, folder, ledger, checkpoints, progress)
        run.last_step, run.optimizer_since = last_step(config, progress), progress.optimizer_since
        log.info("Length of the run: %s", describe_length(config, progress))
        with _saving(), Exports(run, folder, ledger, checkpoints) as exports:
            checkpoints.rewind_folder(progress.step)
            exports.catch_up()
            with Report(config, accelerator, progress.step, run.last_step) as report:
                finished = _train_steps(run, progress, checkpoints, exports, report, stop, observer or Observer())
            checkpoints.wait()
            exports.wait()
            cluster.on_main(ledger.prune)
            if finished or config.is_endless:
                assert checkpoints.newest is not None
                exports.finish_run(checkpoints.newest, routine=not finished)
                log.info("Finished at step %d. The model is in %s", progress.step, folder.model)
        if not finished:
            raise stop.granted(progress.step)
        if config.sample_tokens:
            _show(run.sample())


def _require_saves_to_work(
    run: Run, folder: OutputFolder, ledger: Ledger, checkpoints: Checkpoints, progress: Progress
) -> None:
    stepped = [weight for group in run.optimizer.param_groups for weight in group["params"]]
    device = stepped[0].device if stepped else run.parallel.device  # offloading steps on the host
    sizes = Rehearsal(run.config, run.engine.module.parameters(), device).save(folder, checkpoints.tokenizer_files)
    if lack := cluster.on_main(lambda: lack_of_room(room_needed(folder, ledger, progress, sizes))):
        raise ConfigError(lack)


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    """Name a failed save as such, and let no write outlive the block, after which the folder is unlocked."""
    try:
        yield
    except sharded_sf.CheckpointError as error:
        raise TrainingError(f"cannot save: {error}") from error
    finally:
        with contextlib.suppress(Exception):  # the writer has logged it, and another error is on its way
            finish_saves()


def _train_steps(
    run: Run,
    progress: Progress,
    checkpoints: Checkpoints,
    exports: Exports,
    report: Report,
    stop: StopRequest,
    observer: Observer,
) -> bool:
    """Returns whether the run reached its end. Either way, its last step is being saved."""
    config = run.config
    observer.on_start(run, progress.step)
    speedometer = Speedometer(config, run.engine.module, run.parallel.device)

    def save() -> None:
        report.sync()
        checkpoints.save(progress)

    batches = run.data.batches(progress.batch, progress.position)
    remaining = chain(islice(batches, None if run.last_step is None else run.last_step - progress.step), [None])
    try:
        for batch, upcoming in pairwise(remaining):
            assert batch is not None
            is_last = upcoming is None
            with cluster.watchdog(config.timeout_seconds):
                flags = [bool(stop), checkpoints.is_overdue(), checkpoints.write_has_ended(), exports.has_ended()]
                metrics, flags = run.step(progress.step + 1, batch.tokens, flags)
                stopping, overdue, write_ended, export_ended = flags
                progress.advance(batch, batch.size, skipped="skipped" in metrics)
                if (stopping or overdue) and not observer.may_stop_after(progress.step):
                    stopping = overdue = False
                metrics |= {"batch": progress.batch, "tokens": progress.tokens, **speedometer.read(batch.size)}
                leaves_a_model = is_last or (stopping and config.is_endless)
                if leaves_a_model or _is_due(progress, config.validate_every):
                    metrics |= run.validate()
                observer.on_step(run, metrics)
                speedometer.restart()
                report.write(metrics)

            if write_ended:
                checkpoints.wait()
            if cause := _divergence(config, progress, metrics):
                checkpoints.wait()
                raise DivergedError(f"the run diverged at step {progress.step}: {cause}")
            if export_ended:
                exports.wait()
            if not progress.skipped_in_a_row:
                checkpoints.vouch(metrics["loss"])

            is_routine = (overdue or _is_due(progress, config.save_every)) and not progress.skipped_in_a_row
            saving = stopping or is_last or is_routine or _is_due(progress, config.keep_every)
            if _is_due(progress, config.export_every):
                report.sync()
                exports.begin(progress, with_checkpoint=saving)
            elif saving:
                save()
            if leaves_a_model and not progress.skipped_in_a_row:
                checkpoints.vouch(metrics["val_loss"])  # no later step will try these weights
            if stopping and not is_last:
                return False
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


def _is_due(progress: Progress, every: int | None) -> bool:
    return every is not None and progress.step % every == 0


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
