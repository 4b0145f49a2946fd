"""A whole run: its start or resume, its steps, and the model at its end."""

import contextlib
import logging
import sys
from collections.abc import Iterator

import sharded_sf
from sharded_sf.checkpoint.save import finish_saves
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.budget import describe_length, last_step
from sharded_sf.pretrain.checkpoints import Checkpoints, Progress
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.dry_run import dry_run
from sharded_sf.pretrain.errors import ConfigError, TrainingError
from sharded_sf.pretrain.exports import Exports
from sharded_sf.pretrain.ledger import Ledger
from sharded_sf.pretrain.output import OutputFolder
from sharded_sf.pretrain.parallel import accelerator_for
from sharded_sf.pretrain.preflight import Rehearsal, lack_of_room, room_needed
from sharded_sf.pretrain.report import Report, logging_to
from sharded_sf.pretrain.run import TrainingRun
from sharded_sf.pretrain.starting_point import candidates
from sharded_sf.pretrain.steps import Observer, StepLoop
from sharded_sf.pretrain.stopping import StopRequest, deferring_signals

__all__ = ["Observer", "train"]

log = logging.getLogger(__name__)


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
        run = TrainingRun(config, accelerator)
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
                finished = StepLoop(run, progress, checkpoints, exports, report, stop, observer).take_all()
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
    run: TrainingRun, folder: OutputFolder, ledger: Ledger, checkpoints: Checkpoints, progress: Progress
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


def _show(sample: str) -> None:
    if cluster.rank() == 0:
        # A young model draws control characters too, which a terminal would obey.
        printable = "".join(each if each.isprintable() or each in "\n\t" else "?" for each in sample)
        encoding = sys.stdout.encoding or "utf-8"
        print(f"A sample from the model:\n{printable.encode(encoding, 'replace').decode(encoding)}", flush=True)
