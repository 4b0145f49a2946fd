"""Saving a run, and resuming it."""

import logging
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import sharded_sf
from sharded_sf.checkpoint.ranks import Ranks
from sharded_sf.pretrain import changes, cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import Batch
from sharded_sf.pretrain.errors import ConfigError, TrainingError
from sharded_sf.pretrain.optimizers import hyperparameters, missing_state
from sharded_sf.pretrain.output import OutputFolder
from sharded_sf.pretrain.run import Run

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Progress:
    step: int = 0
    tokens: int = 0
    batch: int = 0
    position: Any = None  # of the data, after that batch
    skipped_in_a_row: int = 0

    def advance(self, batch: Batch, tokens: int, *, skipped: bool) -> None:
        self.step += 1
        self.tokens += tokens
        self.batch, self.position = batch.number, batch.position
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0


class Checkpoints:
    """Every rank must call each method."""

    def __init__(self, run: Run, folder: OutputFolder) -> None:
        self._run, self._folder, self._config = run, folder, run.config
        self._identity = cluster.on_main(lambda: changes.identity_of(run))
        self._tokenizer_files = _files_of(run.tokenizer.pretrained) if cluster.rank() == 0 else None
        self._pending: Any = None
        self._may_prune = False
        self._saved_step = 0
        # Making the writers' group needs the launcher, and its death is one of the reasons to save.
        Ranks().for_background()

    def save(self, progress: Progress) -> None:
        """Copy the state to host memory, and write it in the background."""
        if progress.step == self._saved_step:
            return
        self.wait()
        extra = {**asdict(progress), "identity": self._identity, "options": changes.options_of(self._config)}
        self._pending = sharded_sf.save_checkpoint(
            self._folder.checkpoint(progress.step),
            self._run.parallel.model,
            self._run.parallel.optimizer,
            extra=extra,
            files=self._tokenizer_files,
            blocking=False,
        )
        # While steps are skipped the weights are suspect, and must not push out the last good ones.
        self._saved_step, self._may_prune = progress.step, not progress.skipped_in_a_row

    def write_has_ended(self) -> bool:
        """Whether `wait` has something to report. Ranks may disagree for a moment."""
        return self._pending is not None and self._pending.done()

    def wait(self) -> None:
        """Finish the save in flight, and raise if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            with cluster.watchdog(self._config.timeout_seconds):
                pending.wait()
            if self._may_prune:
                cluster.on_main(self._folder.prune)

    def export(self) -> None:
        """Write x of the last save as a Hugging Face folder."""
        source = self._folder.checkpoint(self._saved_step)
        cluster.on_main(lambda: sharded_sf.export_model(source, self._folder.model, overwrite=True))

    def resume(self) -> Progress:
        """Load the checkpoint to go on from, if there is one."""
        candidates = cluster.on_main(lambda: _candidates(self._folder))
        for path in candidates:
            try:
                progress = self._load(path)
            except sharded_sf.CheckpointError as error:
                if path == candidates[-1]:
                    raise TrainingError(f"cannot resume: {error}") from None
                log.warning("Passing over a damaged checkpoint: %s", error)
                continue
            cluster.on_main(lambda: self._folder.set_aside_after(progress.step))  # noqa: B023
            if path.resolve() == self._folder.checkpoint(progress.step).resolve():
                self._saved_step = progress.step
            return progress
        if cluster.on_main(self._folder.model.exists):
            raise ConfigError(f"{self._folder.model} has no checkpoint to go on from, and a new run would replace it")
        return Progress()

    def _load(self, path: Path) -> Progress:
        run, config = self._run, self._config
        extra = cluster.on_main(lambda: _read_extra(path))
        identity, options = extra.pop("identity"), extra.pop("options")
        progress = Progress(**extra)
        data_is_new = changes.check_identity(identity, self._identity, options, config)
        if progress.step > config.steps:
            raise ConfigError(f"{path} is past steps {config.steps}: raise steps, or use another output_dir")

        wanted = hyperparameters(run.optimizer)
        sharded_sf.load_checkpoint(path, run.parallel.model, run.parallel.optimizer)
        changed = changes.differences(options, changes.options_of(config))
        arguments = "; ".join(change for name, change in changed.items() if name.startswith("optimizer.kwargs."))
        if arguments and (slot := missing_state(run.optimizer, config, run.parallel.device)):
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
        for first, last in config.skip_batches:
            if first <= progress.batch and [first, last] not in options["skip_batches"]:
                raise ConfigError(
                    f"{path} has already trained on batch {first}: go back to an earlier one with resume_from"
                )
        return progress


def require_resume_from(config: TrainConfig) -> None:
    """Refuse a `resume_from` that the run would need, and that is no checkpoint of this trainer."""
    if config.resume_from and _candidates(OutputFolder(config)) == [Path(config.resume_from)]:
        try:
            _read_extra(Path(config.resume_from))
        except sharded_sf.CheckpointError as error:
            raise ConfigError(f"cannot resume: {error}") from None


def _candidates(folder: OutputFolder) -> list[Path]:
    """The checkpoints to try, the best first."""
    config = folder.config
    own = [folder.checkpoint(step) for step in reversed(folder.saved_steps())]
    if config.resume_from is None:
        return own
    # A job that is started again with the same command has gone back already.
    since_going_back = [path for path in own if _was_saved_by(config, path)]
    if own and own[0] in since_going_back:
        return since_going_back
    return [Path(config.resume_from)]


def _was_saved_by(config: TrainConfig, path: Path) -> bool:
    try:
        return not changes.changes_course(_read_extra(path)["options"], config)
    except sharded_sf.CheckpointError:
        return True  # damaged: it will be passed over


def _read_extra(path: Path) -> dict[str, Any]:
    extra = sharded_sf.read_manifest(path).extra
    if not isinstance(extra, dict) or "identity" not in extra:
        raise ConfigError(f"{path} was not saved by this trainer: export it, and start with model.pretrained")
    return dict(extra)


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
