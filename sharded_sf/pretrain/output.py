"""The output folder: its layout, its lock, and moving things out of a run's way. Nothing here deletes."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError, writing_to

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
ABANDONED = "abandoned"
LOCK_PATIENCE_SECONDS = 60.0  # the run before may still be saving
ROOM_FOR_LOGS = 1 << 20


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def steps_in(parent: Path) -> list[int]:
    """List the steps whose names are taken in a folder, by anything at all, oldest first."""
    names = (re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", path.name) for path in parent.glob("*"))
    return sorted(int(name[1]) for name in names if name)


def is_taken(path: Path) -> bool:
    """Tell whether anything but an empty folder has this name. A link counts, wherever it leads."""
    return path.is_symlink() or (any(path.iterdir()) if path.is_dir() else path.exists())


def same_place(one: Path | str, other: Path | str) -> bool:
    """Tell whether two paths lead to one place, through any links. It need not exist."""
    return os.path.realpath(one) == os.path.realpath(other)


def free_bytes(path: Path) -> float:
    """Return the room on a folder's file system, or infinity if that reports no size, as mounted buckets do."""
    usage = shutil.disk_usage(path)
    return usage.free if usage.total else float("inf")


class OutputFolder:
    """The folder of a run. Only rank 0 changes the folder."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.path = Path(config.output_dir)
        self.checkpoints = self.path / "checkpoints"
        self.exports = self.path / "exports"
        self.model = self.path / "model"
        self.metrics = self.path / METRICS
        self.plot = self.path / "loss.png"
        self._lock_file = self.path / ".lock"
        self._signature = self.checkpoints / ".output_dir"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / step_name(step)

    def export(self, step: int) -> Path:
        return self.exports / step_name(step)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. Every rank calls this."""
        with contextlib.ExitStack() as held:
            cluster.on_main(lambda: self._claim(held))
            yield

    def require_unclaimed(self) -> None:
        """Raise if a run is writing to the folder now."""
        if self._lock_file.is_file():
            with writing_to(self.path, ConfigError), self._lock_file.open("a") as file:
                self._lock(file, patience=0)

    def sign_checkpoints(self) -> None:
        """Say whose folder of checkpoints this is. A copy of the run, if that folder is a link, would share it."""
        place = os.fsencode(self.path.resolve())
        if not self._signature.is_file() or self._signature.read_bytes() != place:
            self._signature.unlink(missing_ok=True)  # in a copy made of hard links, it is the original's file too
            self._signature.write_bytes(place)

    def require_own_checkpoints(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # nobody has signed, or the signer has moved
            signer = Path(os.fsdecode(self._signature.read_bytes()))
            if not signer.samefile(self.path) and (signer / self.checkpoints.name).samefile(self.checkpoints):
                raise ConfigError(
                    f"{self.checkpoints} is also the folder of checkpoints of the run in {signer}: give this run one "
                    "of its own, and go on from the other's checkpoint with resume_from"
                )

    def _claim(self, held: contextlib.ExitStack) -> None:
        with writing_to(f"output_dir {self.path}", ConfigError):
            self.path.mkdir(parents=True, exist_ok=True)
            if (free := free_bytes(self.path)) < ROOM_FOR_LOGS:
                raise ConfigError(f"there is too little room in {self.path}: only {free:,} bytes are free")
            file = held.enter_context(self._lock_file.open("a"))
        self._lock(file, patience=min(LOCK_PATIENCE_SECONDS, self.config.timeout_seconds / 2))

    def _lock(self, file: IO[str], patience: float) -> None:
        deadline = time.monotonic() + patience
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise ConfigError(f"another run is writing to {self.path}") from None
                time.sleep(0.1)
            except OSError:  # some cluster file systems have no locks
                return

    def make_way(self, path: Path) -> None:
        """Set aside whatever has a name that the run is about to write."""
        if is_taken(path):
            self.set_aside([path])

    def set_aside(self, paths: Sequence[Path], *, with_metrics: bool = False) -> list[Path]:
        """Move files, folders and links to a new numbered folder under `abandoned`, and return their new places."""
        homes = {self.path, *map(self._home_of, paths)}
        names = (entry.name for home in homes for entry in (home / ABANDONED).glob("*"))
        number = str(1 + max((int(name) for name in names if name.isdecimal()), default=0))
        places = []
        with writing_to(self.path / ABANDONED):
            if with_metrics and self.metrics.is_file():
                (self.path / ABANDONED / number).mkdir(parents=True)
                shutil.copy(self.metrics, self.path / ABANDONED / number)
            for path in paths:
                name = Path(self.exports.name, path.name) if path.parent == self.exports else Path(path.name)
                places.append(self._home_of(path) / ABANDONED / number / name)
                _move(path, places[-1])
                log.info("Moved %s to %s", path, places[-1])
        return places

    def _home_of(self, path: Path) -> Path:
        """Return the folder under which `path` is set aside.

        A folder that is linked or mounted may lie on another disk, to which nothing can be renamed.
        """
        return path.parent if path.parent.is_symlink() or path.parent.is_mount() else self.path


def _move(path: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # a relative link would lead elsewhere from its new place
        place.symlink_to(os.path.realpath(path))
        path.unlink()
    else:
        path.rename(place)
