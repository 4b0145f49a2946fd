"""Choosing the checkpoint that a run goes on from, or refusing a folder that is not the run's. It only reads."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharded_sf.format.errors import CheckpointError
from sharded_sf.format.manifest import MANIFEST, read_manifest
from sharded_sf.pretrain import changes
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.ledger import Ledger, written_by
from sharded_sf.pretrain.metrics import records_in
from sharded_sf.pretrain.output import OutputFolder, is_taken, steps_in


@dataclass(kw_only=True)
class _Checkpoint:
    """What a readable manifest tells of where a checkpoint comes from."""

    path: Path
    save_id: str
    run: str | None
    step: int
    options: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> "_Checkpoint":
        manifest = read_manifest(path)
        extra = manifest.extra if isinstance(manifest.extra, dict) and "identity" in manifest.extra else {}
        return cls(
            path=path,
            save_id=manifest.save_id,
            run=written_by(manifest).get("run"),
            step=extra.get("step", manifest.step),
            options=extra.get("options", {}),
        )


def candidates(folder: OutputFolder, ledger: Ledger) -> list[Path]:
    """List the checkpoints to try, the best first. With none, the run starts from step 0."""
    config = folder.config
    folder.require_own_checkpoints()
    paths = (folder.checkpoint(step) for step in reversed(steps_in(folder.checkpoints)))
    taken = [path for path in paths if is_taken(path) and not ledger.is_unfinished(path)]
    readable, damaged = _read(taken)
    own = _own(readable, ledger)
    if config.resume_from is not None:
        # A job that is started again with the same command has gone back already.
        if not own or changes.changes_course(own[0].options, config):
            return [_checked_resume_from(Path(config.resume_from), folder, ledger, own, bool(taken))]
        usable = [each.path for each in own if not changes.changes_course(each.options, config)]
    else:
        usable = [each.path for each in own]
    if own and readable[0] is not own[0]:
        raise ConfigError(
            f"{readable[0].path} was saved by another run, and is later than this run's {own[0].path.name}: "
            "move it away, or go on from it with resume_from and another output_dir"
        )
    if found := [path for path in taken if path in usable or path in damaged]:
        return found
    if taken:
        raise ConfigError(
            f"{taken[0]} has no {MANIFEST}, and there is no whole checkpoint to go on from: if a copy is under "
            "way, let it finish; otherwise move that away, or use another output_dir"
        )
    if is_taken(folder.model):
        raise ConfigError(f"{folder.model} has no checkpoint to go on from, and a new run would replace it")
    return []


def _read(paths: list[Path]) -> tuple[list[_Checkpoint], list[Path]]:
    """Return the checkpoints whose manifests can be read, and the paths of those whose manifests cannot."""
    readable, damaged = [], []
    for path in paths:
        try:
            readable.append(_Checkpoint.at(path))
        except CheckpointError:
            damaged += [path] if (path / MANIFEST).exists() else []
    return readable, damaged


def _own(readable: list[_Checkpoint], ledger: Ledger) -> list[_Checkpoint]:
    """Pick the checkpoints of the folder's run. If the ledger knows none, the newest that is no link decides."""
    record = ledger.record
    if known := [each for each in readable if each.run == record.run or each.save_id == record.origin]:
        return known
    present = [each for each in readable if not each.path.is_symlink()] or readable
    return [each for each in present if each.run == present[0].run]


def _checked_resume_from(
    path: Path, folder: OutputFolder, ledger: Ledger, own: list[_Checkpoint], has_checkpoints: bool
) -> Path:
    try:
        source = _Checkpoint.at(path)
    except CheckpointError as error:
        raise ConfigError(f"cannot resume: {error}") from None
    homes = (Path(os.path.realpath(home)) for home in (folder.path, folder.checkpoints))
    belongs_here = (
        any(path.resolve().is_relative_to(home) for home in homes)
        or source.save_id in {ledger.record.origin, *(each.save_id for each in own)}
        or source.run in {ledger.record.run, *(each.run for each in own if each.run)}
        or any(changes.goes_back_to_the_same(each.options, folder.config) for each in own)
    )
    has_history = any(record["step"] <= source.step for record in records_in(folder.metrics))
    if not belongs_here and (has_checkpoints or has_history or is_taken(folder.model)):
        raise ConfigError(f"{folder.path} holds a run that {path} is not known to be part of: use another output_dir")
    return path
