"""The output folder: who may write to it, and which checkpoints it keeps. Only rank 0 changes it."""

import contextlib
import fcntl
import logging
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.report import METRICS

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
LOCK_PATIENCE_SECONDS = 60.0  # the run before may still be saving


class OutputFolder:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.path = Path(config.output_dir)
        self.model = self.path / "model"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. Every rank calls this."""
        with contextlib.ExitStack() as held:
            cluster.on_main(lambda: self._lock(held))
            yield

    def _lock(self, held: contextlib.ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((self.path / ".lock").open("w"))
        except OSError as error:
            raise ConfigError(f"cannot write to output_dir: {error}") from None
        deadline = time.monotonic() + min(LOCK_PATIENCE_SECONDS, self.config.timeout_seconds / 2)
        while True:
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise ConfigError(f"another run is writing to {self.path}") from None
                time.sleep(0.1)
            except OSError:  # some cluster file systems have no locks
                return

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        """The steps whose save was completed, oldest first."""
        return [step for step in self._steps() if (self.checkpoint(step) / MANIFEST).is_file()]

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.path.glob("checkpoints/*/"))
        return sorted(int(name[1]) for name in names if name)

    def prune(self) -> None:
        """Delete the checkpoints that are not to be kept, and what unfinished saves have left."""
        saved, every = self.saved_steps(), self.config.keep_every
        kept = {*saved[-self.config.keep_last :], *(step for step in saved if every and step % every == 0)}
        for step in set(self._steps()) - kept:
            (self.checkpoint(step) / MANIFEST).unlink(missing_ok=True)  # first, so that no half is taken as whole
            shutil.rmtree(self.checkpoint(step))

    def set_aside_after(self, step: int) -> None:
        """Move the later checkpoints, and a copy of the metrics, out of the way of a run that goes back."""
        if not (later := [saved for saved in self.saved_steps() if saved > step]):
            return
        aside = self.path / "abandoned" / str(len(list(self.path.glob("abandoned/*"))) + 1)
        aside.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(self.path / METRICS, aside)
        for saved in later:
            self.checkpoint(saved).rename(aside / self.checkpoint(saved).name)
        log.info("Moved the checkpoints after step %d to %s", step, aside)
