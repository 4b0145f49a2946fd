"""Models for `from_pretrained`: those of `export_every`, made while training goes on, and the run's last."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import sharded_sf
from sharded_sf.checkpoint.save import PendingSave
from sharded_sf.checkpoint.weights_only import save_weights
from sharded_sf.format.manifest import MANIFEST
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.checkpoints import Checkpoints, Progress
from sharded_sf.pretrain.errors import writing_to
from sharded_sf.pretrain.ledger import Ledger
from sharded_sf.pretrain.metrics import records_in
from sharded_sf.pretrain.output import OutputFolder, is_taken
from sharded_sf.pretrain.plot import plot_losses
from sharded_sf.pretrain.run import TrainingRun
from sharded_sf.pretrain.watchdog import watchdog

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class Exports(ExitStack):
    """Writes the models of `export_every`, and the run's last one.

    Every rank must call each method. The ranks save their shares of x, and a thread of rank 0 joins them.
    """

    def __init__(self, run: TrainingRun, folder: OutputFolder, ledger: Ledger, checkpoints: Checkpoints) -> None:
        super().__init__()
        self._run, self._folder, self._ledger, self._checkpoints = run, folder, ledger, checkpoints
        self._thread = self.enter_context(ThreadPoolExecutor(1, thread_name_prefix="export"))
        self._job: Future[None] | None = None  # rank 0's
        self._in_flight: tuple[int, PendingSave] | None = None

    def catch_up(self) -> None:
        """Make the exports that a kill cut short."""
        for step in cluster.on_main(lambda: list(self._ledger.record.owed_exports)):
            self._submit(self._make_late_export, step)
            self._in_flight = step, PendingSave()
            self.wait()

    def _make_late_export(self, step: int) -> None:
        sources = (self._ledger.weights_for_export(step), self._folder.checkpoint(step))
        source = next((path for path in sources if (path / MANIFEST).exists()), None)
        if source and not is_taken(self._folder.export(step)):
            self._make_export(step, source, PendingSave())

    def begin(self, progress: Progress, *, with_checkpoint: bool) -> None:
        """Start the export of this step. If the step is also saved as a checkpoint, x is copied only once."""
        step, parallel = progress.step, self._run.parallel
        self.wait()
        self._checkpoints.wait()
        cluster.on_main(lambda: self._ledger.mark_export_due(step))
        if with_checkpoint:
            source, write = self._folder.checkpoint(step), self._checkpoints.save(progress)
        else:
            source = self._ledger.weights_for_export(step)
            write = save_weights(source, parallel.model, parallel.optimizer, self._checkpoints.tokenizer_files)
        self._submit(self._make_export, step, source, write)
        self._in_flight = step, write

    def _make_export(self, step: int, source: Path, write: PendingSave) -> None:
        while not write.done():  # only the training thread may `wait`
            time.sleep(_POLL_SECONDS)
        self._folder.make_way(self._folder.export(step))
        sharded_sf.export_model(source, self._folder.export(step), dtype=self._run.config.export_dtype)

    def has_ended(self) -> bool:
        """Tell whether `wait` has something to report. Only rank 0 knows."""
        return self._job is not None and self._job.done()

    def wait(self) -> None:
        """Finish the export in flight, and raise if it failed."""
        if self._in_flight:
            (step, write), self._in_flight = self._in_flight, None
            with watchdog(self._run.config.timeout_seconds):
                write.wait()
            self._finish_job()
            cluster.on_main(lambda: self._ledger.mark_export_done(step))

    def finish_run(self, source: Path, *, routine: bool) -> None:
        """Write the model from a checkpoint, and the plot. A routine model is replaced by the run's next."""
        self._submit(self._make_model_and_plot, source, routine)
        self._finish_job()

    def _make_model_and_plot(self, source: Path, routine: bool) -> None:
        model, plot = (self._ledger.scratch / path.name for path in (self._folder.model, self._folder.plot))
        sharded_sf.export_model(source, model)
        self._ledger.publish_model(model, routine=routine)
        with writing_to(self._folder.plot):
            plot_losses(records_in(self._folder.metrics), plot)
        self._ledger.publish_plot(plot)

    def _submit(self, work: Callable[..., None], *arguments: object) -> None:
        if cluster.rank() == 0:
            self._job = self._thread.submit(work, *arguments)

    def _finish_job(self) -> None:
        """Wait for rank 0's export on every rank.

        Rank 0 keeps telling the others that it is alive, so that a job may outlast `timeout_seconds`.
        """
        jobs, self._job = [self._job] if self._job else [], None
        patience = min(1.0, self._run.config.timeout_seconds / 4)
        while cluster.on_main(lambda: bool(wait(jobs, patience).not_done)):
            pass
        cluster.on_main(lambda: jobs[0].result())
