"""Saving a run, and resuming it."""

import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import sharded_sf
from sharded_sf.checkpoint.save import PendingSave
from sharded_sf.pretrain import changes, cluster, handover
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import TokenBatch
from sharded_sf.pretrain.errors import ConfigError, TrainingError
from sharded_sf.pretrain.ledger import Ledger
from sharded_sf.pretrain.metrics import rewind_metrics
from sharded_sf.pretrain.optimizers import hyperparameters, missing_state
from sharded_sf.pretrain.output import OutputFolder, same_place
from sharded_sf.pretrain.run import TrainingRun
from sharded_sf.pretrain.watchdog import watchdog

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Progress:
    step: int = 0
    tokens: int = 0
    batch: int = 0
    position: Any = None  # of the data, after that batch
    skipped_in_a_row: int = 0
    optimizer_since: int = 0  # the step after which the present optimizer took the run over

    def advance(self, batch: TokenBatch, tokens: int, *, skipped: bool) -> None:
        self.step += 1
        self.tokens += tokens
        self.batch, self.position = batch.number, batch.position
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0


class Checkpoints:
    """Saves a run and resumes it. Every rank must call each method."""

    def __init__(self, run: TrainingRun, folder: OutputFolder, ledger: Ledger) -> None:
        self._run, self._folder, self._ledger, self._config = run, folder, ledger, run.config
        self._identity = cluster.on_main(lambda: changes.identity_of(run))
        self.tokenizer_files = files_of(run.tokenizer.pretrained) if cluster.rank() == 0 else {}
        self.newest: Path | None = None  # the checkpoint that the run last saved or resumed from
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._pending: PendingSave | None = None
        self._awaits_proof = False

    def save(self, progress: Progress) -> PendingSave:
        """Copy the state to host memory, and write it in the background."""
        if progress.step == self._saved_step:
            return self._pending or PendingSave()
        self.wait()
        extra = {
            **asdict(progress),
            "identity": self._identity,
            "options": changes.options_of(self._config),
            "written_by": cluster.on_main(lambda: self._ledger.begin_checkpoint(progress.step)),
        }
        self.newest = self._folder.checkpoint(progress.step)
        self._pending = pending = sharded_sf.save_checkpoint(
            self.newest,
            self._run.parallel.model,
            self._run.parallel.optimizer,
            extra=extra,
            files=self.tokenizer_files,
            blocking=False,
        )
        self._saved_step, self._saved_at, self._awaits_proof = progress.step, time.monotonic(), True
        return pending

    def is_overdue(self) -> bool:
        """Tell whether `save_every_minutes` have passed on this rank, and a save would not wait for the one before."""
        minutes = self._config.save_every_minutes
        return minutes is not None and self._pending is None and time.monotonic() - self._saved_at > 60 * minutes

    def note_finite_loss(self, loss: float) -> None:
        """Report a finite loss. The first after a save is that of the saved weights, and shows them to be good."""
        if self._awaits_proof:
            self._awaits_proof = False
            cluster.on_main(lambda: self._ledger.mark_good(self._saved_step, loss))
            if self._pending is None:
                cluster.on_main(self._ledger.prune)

    def write_has_ended(self) -> bool:
        """Tell whether `wait` has something to report. Ranks may disagree for a moment."""
        return self._pending is not None and self._pending.done()

    def wait(self) -> None:
        """Finish the save in flight, and raise if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            with watchdog(self._config.timeout_seconds):
                pending.wait()
            cluster.on_main(self._ledger.prune)

    def resume(self, candidates: list[Path]) -> Progress:
        """Load the first of these checkpoints that is not damaged. Nothing on disk changes."""
        self.newest, progress = first_usable(candidates, self._load)
        if self.newest and same_place(self.newest, self._folder.checkpoint(progress.step)):
            self._saved_step, self._awaits_proof = progress.step, True
        return progress

    def rewind_folder(self, step: int) -> None:
        """Move what follows the step that the run starts from out of its way."""
        cluster.on_main(lambda: self._ledger.start_from(step, self.newest))
        cluster.on_main(lambda: rewind_metrics(self._folder, step))
        self._saved_at = time.monotonic()

    def _load(self, path: Path) -> Progress:
        run, config = self._run, self._config
        progress, options, data_is_new = cluster.on_main(lambda: check_resume(path, run, self._identity))

        wanted = hyperparameters(run.optimizer)
        sharded_sf.load_checkpoint(
            path, run.parallel.model, run.parallel.optimizer, change_method=_is_named(path, config)
        )
        changed = changes.differences(options, changes.options_of(config))
        arguments = "; ".join(change for name, change in changed.items() if name.startswith("optimizer.kwargs."))
        if (
            arguments
            and "optimizer.name" not in changed
            and (slot := missing_state(run.optimizer, config, run.parallel.device))
        ):
            raise ConfigError(
                f"the optimizer now needs the state {slot}, which {path} lacks ({arguments}): "
                "change that back, or use another output_dir"
            )
        for group, values in zip(run.optimizer.param_groups, wanted, strict=True):
            group.update(values)  # the options win over the checkpoint

        log.info("Resuming from %s on %d ranks; the batches do not depend on their number", path, cluster.size())
        for change in changed.values():
            log.info("Changed %s", change)
        if data_is_new:
            progress.position = None
        if data_is_new or (config.new_phase and not options["new_phase"]):
            log.info("A new phase starts after step %d", progress.step)
            if hasattr(run.optimizer, "restart_average"):
                run.optimizer.restart_average()
        return progress


def first_usable(candidates: list[Path], load: Callable[[Path], Progress]) -> tuple[Path | None, Progress]:
    """Return the first checkpoint that `load` finds undamaged, with its progress. With no candidates, start anew."""
    for path in candidates:
        try:
            return path, load(path)
        except sharded_sf.CheckpointError as error:
            if path == candidates[-1]:
                raise TrainingError(f"cannot resume: {error}") from None
            log.warning("Passing over a damaged checkpoint: %s", error)
    return None, Progress()


def check_resume(
    path: Path, run: changes.RunDescription, live_identity: dict[str, changes.Settings]
) -> tuple[Progress, changes.Settings, bool]:
    """Refuse a checkpoint that these options cannot go on from. Its tensors are not read.

    Returns its progress, the options that it was saved with, and whether the data is new.
    """
    manifest, config = sharded_sf.read_manifest(path), run.config
    if _is_named(path, config):
        handover.require_usable_state(path, manifest, run.optimizer)
    extra = manifest.extra
    if not isinstance(extra, dict) or "identity" not in extra:
        if not _is_named(path, config):
            raise ConfigError(f"{path} was not saved by this trainer: name it with resume_from to start a run from it")
        handover.require_same_settings(path, manifest, run.description)
        log.info("%s was not saved by this trainer: its model and optimizer state start a new run, at step 0", path)
        return Progress(), changes.options_of(config), False
    extra = dict(extra)
    identity, options = extra.pop("identity"), extra.pop("options")
    extra.pop("written_by", None)
    progress = Progress(**extra)
    if _is_named(path, config) and identity["optimizer"] != live_identity["optimizer"]:
        identity, progress.optimizer_since = identity | {"optimizer": {}}, progress.step
    data_is_new = changes.check_identity(identity, live_identity, options, config)
    if config.tokens is not None:
        if progress.tokens > config.tokens != options.get("tokens"):  # a run's last batch may pass its own budget
            raise ConfigError(f"{path} is past tokens {config.tokens:,.0f}: raise tokens, or use another output_dir")
    elif config.steps is not None and progress.step > config.steps:
        raise ConfigError(f"{path} is past steps {config.steps}: raise steps, or use another output_dir")
    for first, last in config.skip_batches:
        if first <= progress.batch and [first, last] not in options["skip_batches"]:
            raise ConfigError(
                f"{path} has already trained on batch {first}: go back to an earlier one with resume_from"
            )
    return progress, options, data_is_new


def _is_named(path: Path, config: TrainConfig) -> bool:
    """Tell whether `resume_from` names this checkpoint.

    Only a checkpoint that `resume_from` names may be another optimizer's, or come from outside the trainer.
    """
    return config.resume_from is not None and same_place(path, config.resume_from)


def files_of(tokenizer: Any) -> dict[str, bytes]:
    """Return the files that `save_pretrained` writes for a tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
