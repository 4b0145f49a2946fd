"""Finding before the first step what would stop a run at a save. The real start and the dry run share this."""

import math
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

import sharded_sf
from sharded_sf.optim.base import KernelOptimizer
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.budget import last_step
from sharded_sf.pretrain.checkpoints import Progress
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError, writing_to
from sharded_sf.pretrain.ledger import Ledger
from sharded_sf.pretrain.model import whole_shape
from sharded_sf.pretrain.optimizers import build_optimizer
from sharded_sf.pretrain.output import ROOM_FOR_LOGS, OutputFolder, free_bytes

_LONGEST_SIDE = 128  # from here on, optimizers that factor or quantize their state do so


class Rehearsal:
    """A step and a save of the run's optimizer, on small tensors of the model's kinds. Every rank makes one."""

    def __init__(self, config: TrainConfig, weights: Iterable[torch.Tensor], device: torch.device) -> None:
        shapes = [whole_shape(weight) for weight in weights]
        self.parameters = sum(map(math.prod, shapes))
        largest = {len(shape): shape for shape in sorted(shapes, key=math.prod)}
        self._model = torch.nn.ParameterList(
            torch.ones([min(side, _LONGEST_SIDE) for side in shape], device=device) for shape in largest.values()
        )
        self._numel = sum(weight.numel() for weight in self._model)
        self.optimizer = build_optimizer(self._model.named_parameters(), config)
        if isinstance(self.optimizer, KernelOptimizer):
            sharded_sf.attach(self._model, self.optimizer)
        for weight in self._model:
            weight.grad = torch.ones_like(weight)
        try:
            self.optimizer.step()
        except Exception as error:  # any optimizer may be named, so anything may be raised
            raise ConfigError(f"the optimizer {config.optimizer.name} cannot take a step: {error}") from None

    @property
    def state_bytes(self) -> int:
        """The optimizer's state in memory, for one parameter."""
        slots = [slot for state in self.optimizer.state.values() for slot in state.values()]
        return round(sum(slot.nbytes for slot in slots if isinstance(slot, torch.Tensor)) / self._numel)

    def save(self, folder: OutputFolder, files: Mapping[str, bytes]) -> "DiskSizes":
        """Have every rank write where the run will, and leave nothing. Returns the sizes of the real saves."""
        cluster.on_main(lambda: _require_replaceable(folder))
        for place in (folder.path, folder.checkpoints, *([folder.exports] if folder.config.export_every else [])):
            saved_bytes = self._save_in(place, files)
        beside = cluster.on_main(lambda: sum(map(len, files.values())))
        export_width = 2 if folder.config.export_dtype == "bfloat16" else 4
        return DiskSizes(
            checkpoint=self.parameters * saved_bytes // self._numel + beside,
            model=self.parameters * 4 + beside,
            export=self.parameters * export_width + beside,
        )

    def _save_in(self, place: Path, files: Mapping[str, bytes]) -> int:
        name, missing = cluster.on_main(lambda: (f".rehearsal-{secrets.token_hex(8)}", _missing_parts(place)))
        trial = _without(place, missing) / name
        path = trial.joinpath("save", *missing)  # so deep that nothing which watches for manifests takes it for one
        try:
            sharded_sf.save_checkpoint(path, self._model, self.optimizer, files=files)
            return cluster.on_main(lambda: sharded_sf.read_manifest(path).nbytes)
        except (sharded_sf.CheckpointError, OSError) as error:
            cause = str(error).replace(str(path), str(place))
            raise ConfigError(f"the run could not be saved in output_dir: {cause}") from None
        finally:
            if cluster.rank() == 0:
                shutil.rmtree(trial, ignore_errors=True)


def _require_replaceable(folder: OutputFolder) -> None:
    with writing_to(f"output_dir {folder.path}", ConfigError):
        if folder.model.is_mount() and not folder.model.is_symlink():
            raise ConfigError(f"{folder.model} is a mount point, so the finished model could not take its place")


def _missing_parts(path: Path) -> tuple[str, ...]:
    """Return the names at the end of a path that do not exist yet."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100 - `resolve` would hide a link that leads nowhere
    return whole.relative_to(next(each for each in (whole, *whole.parents) if os.path.lexists(each))).parts


def _without(path: Path, last_parts: tuple[str, ...]) -> Path:
    whole = Path(os.path.abspath(path))  # noqa: PTH100
    return whole.parents[len(last_parts) - 1] if last_parts else whole


@dataclass(kw_only=True)
class DiskSizes:
    """The bytes on disk of one checkpoint, the finished model, and one model of `export_every`."""

    checkpoint: int
    model: int
    export: int


def room_needed(folder: OutputFolder, ledger: Ledger, progress: Progress, sizes: DiskSizes) -> dict[Path, int]:
    """Return the most bytes that the rest of the run adds to each folder at one time.

    Where the end is not known, only the next milestone and the next export count.
    """
    config, step = folder.config, progress.step
    end = last_step(config, progress)

    def to_come(every: int | None) -> int:
        if every is None:
            return 0
        if end is None:
            return 1
        count = end // every - step // every
        return count if config.data.repeat else min(count, 1)  # the data may run out at any step

    milestones, exports = to_come(config.keep_every), to_come(config.export_every)
    routine = config.keep_last + 1  # the next is written before the oldest goes
    if end is not None and (end == step or not config.save_every_minutes):
        at_the_end = end > step and end % config.save_every != 0
        routine = min(routine, end // config.save_every - step // config.save_every + at_the_end - milestones)
    held = sum(save.routine for save in ledger.record.saves)
    routine = min(routine, max(1, config.keep_last + 1 - held))
    metrics = folder.metrics.stat().st_size if folder.metrics.is_file() else 0
    return {
        folder.checkpoints: (routine + milestones) * sizes.checkpoint,
        folder.exports: exports * sizes.export,
        folder.path: sizes.model + metrics + ROOM_FOR_LOGS,  # an export's x needs the model's room for a while
    }


def lack_of_room(needs: Mapping[Path, int]) -> str | None:
    """Say which disk cannot hold what `room_needed` returned, if any cannot."""
    totals, places = Counter[int](), {}
    for path, size in needs.items():
        existing = _without(path, _missing_parts(path))
        disk = existing.stat().st_dev
        totals[disk] += size
        places[disk] = path, free_bytes(existing)
    for disk, (path, free) in places.items():
        if totals[disk] > free:
            return (
                f"there is too little room in {path}: the run needs {totals[disk] / 1e6:,.1f} MB more, and "
                f"{free / 1e6:,.1f} MB are free. Make room, lower keep_last, or raise keep_every or export_every"
            )
    return None
