"""Running the checks on every rank, and printing the table even if a rank dies or hangs."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import or_
from pathlib import Path
from typing import Any

import torch.distributed as dist

from sharded_sf.check import kernels, network, training
from sharded_sf.check.findings import CheckFailed, Finding, as_table
from sharded_sf.format.errors import some_of
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.errors import ConfigError, TrainingError
from sharded_sf.ranks import Ranks

_ROLL_CALL_SECONDS = 5
_LAUNCH_REMEDY = "Change the launch as the message says. No other check has run."
_TIME_OUT_REMEDY = "On a slow machine, raise --timeout_seconds. The checks after this one have not run."
_LOST_RANK_REMEDY = (
    "Read the log of the first rank that is named. If none is, open all TCP ports between the nodes, and run again "
    f"with NCCL_DEBUG=INFO. {_TIME_OUT_REMEDY}"
)


def run_checks(output_dir: Path, timeout_seconds: float) -> list[Finding]:
    """Run all the checks that can run, and have rank 0 print the table. Every rank calls this."""
    try:
        cluster.join(timeout_seconds)
    except (TrainingError, RuntimeError) as error:
        remedy = _LAUNCH_REMEDY if isinstance(error, ConfigError) else network.MEETING_REMEDY
        findings = [Finding("ranks meet", False, str(error), remedy)]
        if os.environ.get("LOCAL_RANK", "0") == "0":  # rank 0 may be the one that is missing
            print(as_table(findings), flush=True)
        return findings
    folder = training.ScratchFolder(output_dir)
    checklist = _Checklist(timeout_seconds, clean_up=folder.close)
    with contextlib.suppress(_RanksLost), _cleaning_up_on_sigterm(folder.close), folder:
        checklist.run("ranks meet", network.check_meeting, network.MEETING_REMEDY)
        checklist.run("all-reduce", network.check_all_reduce, network.ALL_REDUCE_REMEDY)
        checklist.run("slowest rank", network.check_pace, network.PACE_REMEDY)
        for name in kernels.OPTIMIZERS:
            checklist.run(f"{name}'s kernel", partial(kernels.check_optimizer, name), kernels.REMEDY)
        checklist.run("shared folder", folder.check, training.FOLDER_REMEDY)
        for name in training.OPTIMIZERS:
            with training.ShortRun(name, timeout_seconds) as run:
                checklist.run(f"{name} shows x", run.check_evaluation, training.EVALUATION_REMEDY)
                checklist.run(f"{name} resumes", partial(run.check_resume, folder.path), training.RESUME_REMEDY)
    checklist.print()
    return checklist.findings


@contextlib.contextmanager
def _cleaning_up_on_sigterm(clean_up: Callable[[], None]) -> Iterator[None]:
    def end(number: int, _: object) -> None:
        clean_up()
        os._exit(128 + number)  # an orderly exit would wait for the other ranks

    earlier = signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


class _RanksLost(Exception):
    """The ranks can no longer reach each other, so no further check can run."""


class _Checklist:
    def __init__(self, timeout_seconds: float, clean_up: Callable[[], None]) -> None:
        self.findings: list[Finding] = []
        self._clean_up = clean_up
        self._ranks = Ranks()
        self._patience = 0.9 * timeout_seconds  # at the time-out itself, NCCL would end the process with no table
        # A connection of its own, because a thread that hangs may be holding the usual one.
        world: Any = dist.group.WORLD
        self._store = world.get_group_store().clone() if world else None

    def run(self, name: str, check: Callable[[], str], remedy: str) -> None:
        """Run a check, which returns what it measured or raises. It fails on all ranks if it does on any."""
        timer = threading.Timer(self._patience, self._give_up, [name])
        timer.start()
        try:
            try:
                detail, failures = check(), {}
            except Exception as error:
                detail, failures = "", {self._ranks.rank: _describe(error)}
            try:
                failures = self._ranks.all_reduce(failures, or_)
            except RuntimeError as error:
                timer.cancel()
                self._note_lost_ranks(name, failures.get(self._ranks.rank) or _describe(error))
                raise _RanksLost from error
        finally:
            timer.cancel()
        if failures:
            detail = failures[min(failures)]
            if len(failures) < self._ranks.size:
                detail = f"on rank {some_of(sorted(failures))}: {detail}"
        self.findings.append(Finding(name, not failures, detail, remedy))

    def print(self) -> None:
        if self._ranks.rank == 0:
            print(as_table(self.findings), flush=True)

    def _give_up(self, name: str) -> None:
        self._note_lost_ranks(name, f"it did not finish within {self._patience:g} seconds")
        self.print()
        self._clean_up()
        os._exit(1)

    def _note_lost_ranks(self, name: str, cause: str) -> None:
        """Hold a roll call. A rank that has died, or is still in an earlier check, does not answer."""
        if self._store is not None:
            keys = [f"check/{len(self.findings)}/{rank}" for rank in range(self._ranks.size)]
            with contextlib.suppress(dist.DistError):  # the store is in rank 0, which may be the one that is lost
                self._store.set(keys[self._ranks.rank], "")
                # The others outstay rank 0, because a launcher ends all its ranks when the first one fails.
                time.sleep(_ROLL_CALL_SECONDS * (2 if self._ranks.rank else 1))
                asked = enumerate(keys if self._ranks.rank == 0 else [])
                if silent := [rank for rank, key in asked if not self._store.check([key])]:
                    cause = f"rank {some_of(silent, most=16)} does not answer; {cause}"
        remedy = _LOST_RANK_REMEDY if self._ranks.size > 1 else _TIME_OUT_REMEDY
        self.findings.append(Finding(name, False, cause, remedy))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, CheckFailed | TrainingError) else f"{type(error).__name__}: {error}"
