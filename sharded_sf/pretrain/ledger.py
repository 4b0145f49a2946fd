"""The record of what a run has written, and the only code that deletes any of it.

The rule: a checkpoint is deleted only if the ledger lists that very save as routine, its folder holds nothing
else, and a later checkpoint of the run is whole and known to be good. What the ledger does not list is never
deleted, so a ledger that is lost or out of date costs only room.
"""

import contextlib
import filecmp
import json
import logging
import os
import re
import secrets
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sharded_sf.format.disk import make_folder, sync, write_synced
from sharded_sf.format.errors import CheckpointError, expect
from sharded_sf.format.layouts import is_file_of_a_save, save_prefix
from sharded_sf.format.manifest import MANIFEST, Manifest, read_manifest
from sharded_sf.format.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_WEIGHTS, read_json
from sharded_sf.pretrain.errors import writing_to
from sharded_sf.pretrain.output import OutputFolder, same_place, step_name, steps_in

log = logging.getLogger(__name__)

LEDGER = ".ledger.json"
KEEP = "KEEP.txt"
VERSION = 1
SPIKE_FACTOR = 1.5  # a loss this many times an earlier checkpoint's is no reason to give that one up


def _new_id() -> str:
    return secrets.token_hex(8)


@dataclass(kw_only=True)
class LedgerEntry:
    """A checkpoint that this run began to write."""

    step: int
    routine: bool
    token: str = field(default_factory=_new_id)  # also in the checkpoint, to tell it from another of that step
    loss: float | None = None  # that its weights went on to give; None until they are known to be good


@dataclass(kw_only=True)
class LedgerRecord:
    """The contents of the ledger's file."""

    version: int = VERSION
    run: str = field(default_factory=_new_id)
    origin: str | None = None  # the save_id of the checkpoint that the run took over from another
    saves: list[LedgerEntry] = field(default_factory=list)  # oldest first
    owed_exports: list[int] = field(default_factory=list)
    # A stamp is a file's size and time of writing. A file whose stamp differs is no longer the run's own.
    plot: list[int] | None = None
    routine_model: dict[str, list[int]] = field(default_factory=dict)


class Ledger:
    """Records what a run writes, and deletes only that.

    Only rank 0 calls its methods, and only from one thread. Making one changes nothing on disk.
    """

    def __init__(self, folder: OutputFolder) -> None:
        self._folder, self._file = folder, folder.path / LEDGER
        found = _read_record(self._file)
        self._was_readable, self.record = found is not None, found or LedgerRecord()
        self.scratch = folder.path / f".scratch-{self.record.run}"
        # A checkpoint's commit removes every file with such a name, so this marks exactly the unfinished ones.
        self._unfinished_mark = save_prefix(self.record.run) + "unfinished"

    def start_from(self, step: int, source: Path | None) -> None:
        """Bring the folder to where the run stood after `step`, which it has loaded from `source`."""
        folder, record = self._folder, self.record
        with writing_to(folder.path):
            if not self._was_readable:
                folder.make_way(self._file)
            for path in map(folder.checkpoint, steps_in(folder.checkpoints)):
                if self.is_unfinished(path):
                    self._delete(path)
                elif (path / MANIFEST).exists() and (path / self._unfinished_mark).exists():
                    (path / self._unfinished_mark).unlink()  # the kill came just after the commit
            later = [folder.checkpoint(each) for each in steps_in(folder.checkpoints) if each > step]
            later += [folder.export(each) for each in steps_in(folder.exports) if each > step]
            record.saves = [save for save in record.saves if save.step <= step]
            record.owed_exports = [each for each in record.owed_exports if each <= step]
            if later:
                record.routine_model = {}
            if source:
                self._adopt(source, step)
            for save in record.saves:
                save.routine &= not self._is_milestone(save.step)
            self._write()
            if later:
                folder.set_aside(later, with_metrics=True)
            self._clear_scratch()

    def _adopt(self, source: Path, step: int) -> None:
        manifest = read_manifest(source)
        if written_by(manifest).get("run") != self.record.run:
            self.record.origin = manifest.save_id
            if steps_in(self._folder.checkpoints) and not self.record.saves:
                log.info("The checkpoints that are here already were not recorded as routine, so they will stay")
        if not same_place(source, self._folder.checkpoint(step)):
            self.record.saves = []  # what follows does not descend from them, so it cannot stand in for them
            if written_by(manifest):
                self._ask_to_keep(source)

    def _ask_to_keep(self, source: Path) -> None:
        """Put a KEEP.txt in another run's checkpoint that this run starts from.

        The run that wrote a checkpoint may go on, and never deletes one that holds a file of someone else's.
        """
        try:
            with (source / KEEP).open("a", encoding="utf-8") as note:
                print(
                    f"The run in {self._folder.path.resolve()} began here. This file keeps the checkpoint.", file=note
                )
        except OSError as error:
            log.warning("The run that wrote %s may delete it, because it cannot be marked: %s", source, error)

    def _is_milestone(self, step: int) -> bool:
        config = self._folder.config
        is_named = config.resume_from and same_place(config.resume_from, self._folder.checkpoint(step))
        return bool(is_named or (config.keep_every and step % config.keep_every == 0))

    def begin_checkpoint(self, step: int) -> dict[str, str]:
        """Clear a place for a checkpoint. Returns what it must hold as `written_by` to be known again."""
        path, save = self._folder.checkpoint(step), LedgerEntry(step=step, routine=not self._is_milestone(step))
        with writing_to(path):
            self._folder.make_way(path)
            self.record.saves = [*(each for each in self.record.saves if each.step != step), save]
            self._write()
            make_folder(path)
            self._folder.sign_checkpoints()
            (path / self._unfinished_mark).touch()
        return {"run": self.record.run, "token": save.token}

    def is_unfinished(self, path: Path) -> bool:
        """Tell whether a folder holds only what this run left when it was killed while writing or deleting it."""
        is_marked = not path.is_symlink() and (path / self._unfinished_mark).exists()
        return is_marked and all(is_file_of_a_save(entry.name) and entry.is_file() for entry in path.iterdir())

    def mark_good(self, step: int, loss: float) -> None:
        """Record that the weights saved at a step have given a finite loss."""
        for save in self.record.saves:
            if save.step == step:
                save.loss = loss

    def prune(self) -> None:
        """Delete the routine checkpoints that later ones have made needless. No save may be in flight."""
        record = self.record
        with writing_to(self._folder.checkpoints):
            whole = {save.step: files for save in record.saves if (files := self._files_of(save))}
            record.saves = [save for save in record.saves if save.step in whole]
            for save in self._superseded():
                path = self._folder.checkpoint(save.step)
                own_files = {path / name for name in (*whole[save.step], self._unfinished_mark)}
                if any(entry not in own_files or entry.is_symlink() for entry in path.iterdir()):
                    log.info("Keeping %s, because it holds files that this run did not write", path)
                elif save.routine:
                    self._delete(path)
                record.saves.remove(save)
            self._write()

    def _superseded(self) -> list[LedgerEntry]:
        saves, folder = self.record.saves, self._folder
        losses = {save.step: save.loss for save in saves if save.loss is not None}
        if not losses:
            return []
        newest_good, best = max(losses), min(losses, key=losses.__getitem__)
        needed = {*self.record.owed_exports, best if losses[newest_good] > SPIKE_FACTOR * losses[best] else None}
        linked = _targets_of_links_in(folder.path) | _targets_of_links_in(folder.checkpoints)
        return [
            save
            for save in saves[: -folder.config.keep_last]
            if save.step < newest_good
            and save.step not in needed
            and not any(target.is_relative_to(folder.checkpoint(save.step).resolve()) for target in linked)
        ]

    def _files_of(self, save: LedgerEntry) -> set[str] | None:
        """Name the files of a checkpoint, if it is still that very save, whole, and in its place."""
        path = self._folder.checkpoint(save.step)
        with contextlib.suppress(CheckpointError, OSError):
            manifest = read_manifest(path)
            sizes = {name: info.size for name, info in manifest.files.items()}
            sizes |= {info.file: info.size for info in manifest.companions.values()}
            is_ours = not path.is_symlink() and written_by(manifest).get("token") == save.token
            if is_ours and all((path / name).stat().st_size == size for name, size in sizes.items()):
                return {MANIFEST, *sizes}
        return None

    def _delete(self, checkpoint: Path) -> None:
        """Delete one checkpoint.

        A kill at any point leaves a whole checkpoint, or a folder that is marked as unfinished.
        """
        mark = checkpoint / self._unfinished_mark
        mark.touch()
        (checkpoint / MANIFEST).unlink(missing_ok=True)
        for file in [*(path for path in checkpoint.iterdir() if is_file_of_a_save(path.name) and path != mark), mark]:
            file.unlink()
        with contextlib.suppress(OSError):  # NFS keeps a name for a file that a reader has open
            checkpoint.rmdir()

    def weights_for_export(self, step: int) -> Path:
        """Name the place where the ranks leave x, at a step that has no checkpoint to export from."""
        return self.scratch / step_name(step)

    def mark_export_due(self, step: int) -> None:
        """Keep what an export will be made from until `mark_export_done`, also across a kill."""
        self.record.owed_exports.append(step)
        self._write()

    def mark_export_done(self, step: int) -> None:
        self.record.owed_exports.remove(step)
        self._write()
        self._clear_scratch()

    def _clear_scratch(self) -> None:
        needed = set(map(self.weights_for_export, self.record.owed_exports))
        for path in set(self.scratch.glob("*")) - needed:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        with contextlib.suppress(OSError):
            self.scratch.rmdir()

    def publish_plot(self, new: Path) -> None:
        """Put a file from the scratch folder in the place of the plot."""
        plot = self._folder.plot
        with writing_to(plot):
            if not _has_stamp(plot, self.record.plot):
                self._folder.make_way(plot)
            new.replace(plot)
            self.record.plot = _stamp(plot)
            self._write()
            self._clear_scratch()

    def publish_model(self, new: Path, *, routine: bool) -> None:
        """Put a folder from the scratch folder in the place of the model. A routine model yields to the next."""
        model, names = self._folder.model, [path.name for path in new.iterdir()]
        with writing_to(model):
            is_there = filecmp.cmpfiles(new, model, names, shallow=False)[0] == names
            if not is_there:
                self._replace_model(new)
            if not (is_there and routine):
                self.record.routine_model = {name: _stamp(model / name) for name in names if routine}
                self._write()

    def _replace_model(self, new: Path) -> None:
        model, own = self._folder.model, self.record.routine_model
        may_delete = not model.is_symlink() and all(_has_stamp(model / name, stamp) for name, stamp in own.items())
        earlier = self._folder.set_aside([model])[0] if os.path.lexists(model) else None
        new.rename(model)
        sync(model.parent)
        if earlier is None or earlier.is_symlink() or not earlier.is_dir():
            return
        for path in list(earlier.iterdir()):
            if may_delete and path.name in own:
                path.unlink()
            elif not (model / path.name).exists() and not _would_be_loaded(path.name):
                path.rename(model / path.name)  # the user's own, such as a README
        if not any(earlier.iterdir()):
            with contextlib.suppress(OSError):
                for emptied in (earlier, earlier.parent, earlier.parent.parent):
                    emptied.rmdir()
            log.info("Deleted %s, which the new model replaces", earlier)

    def _write(self) -> None:
        draft = self._file.with_name(f"{LEDGER}.{self.record.run}")
        with writing_to(self._file):
            write_synced(draft, json.dumps(asdict(self.record)).encode())
            draft.replace(self._file)
            sync(self._folder.path)


def written_by(manifest: Manifest) -> dict[str, str]:
    """Return what `begin_checkpoint` gave this checkpoint, or nothing if it was saved in another way."""
    mark = manifest.extra.get("written_by") if isinstance(manifest.extra, dict) else None
    return mark if isinstance(mark, dict) else {}


def _read_record(path: Path) -> LedgerRecord | None:
    try:
        record = expect(read_json(path), LedgerRecord, "the ledger")
    except CheckpointError:
        return None
    return record if record.version == VERSION and re.fullmatch("[0-9a-f]{16}", record.run) else None


def _targets_of_links_in(folder: Path) -> set[Path]:
    # os.walk passes over a folder that vanishes meanwhile, as an export's draft does.
    paths = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    return {Path(os.path.realpath(path)) for path in paths if os.path.islink(path)}  # noqa: PTH114 - it never raises


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _has_stamp(path: Path, stamp: list[int] | None) -> bool:
    return path.is_file() and _stamp(path) == stamp


def _would_be_loaded(name: str) -> bool:
    """Tell whether `from_pretrained` could take a file of this name for a part of the new model's weights."""
    is_shard = re.fullmatch(r"model-\d+-of-\d+\.safetensors", name)
    return bool(is_shard) or name in (*MODEL_WEIGHTS, *ADAPTER_WEIGHTS, ADAPTER_CONFIG)
