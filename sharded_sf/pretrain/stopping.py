"""Stopping in good order, and telling the launcher how the run ended. Imports nothing heavy."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from sharded_sf.pretrain.errors import Interrupted, TrainingError

FAILED = 1
INTERRUPTED = 128 + signal.SIGTERM

_signalled = threading.Event()
_parent = os.getppid()


def _was_launched() -> bool:
    """Tell whether torchrun or `accelerate launch` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGUSR1 into a request to stop."""
    numbers = (signal.SIGTERM, signal.SIGUSR1) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: _signalled.set()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class StopRequest:
    """Whether this rank wants the run to save and stop."""

    def __init__(self, time_limit_minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * (time_limit_minutes or float("inf"))

    def __bool__(self) -> bool:
        orphaned = _was_launched() and os.getppid() != _parent
        return _signalled.is_set() or orphaned or time.monotonic() > self._deadline

    def granted(self, step: int) -> Interrupted:
        _signalled.clear()
        return Interrupted(f"Stopped and saved at step {step}. Run the same command again to go on.")


@contextlib.contextmanager
def exit_status() -> Iterator[None]:
    """Wrap a program's `main`: an expected failure prints one message, and each ending has its status."""
    is_main = os.environ.get("RANK", "0") == "0"
    # For good, because a signal while the process winds down must not turn its ending into a failure.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: _signalled.set())
    try:
        yield
    except TrainingError as error:
        if is_main or not error.on_every_rank:
            print(f"error: {error}", file=sys.stderr)
        sys.exit(FAILED)
    except Interrupted as interruption:
        if is_main:
            print(interruption, flush=True)
        # A launcher takes any status but 0 for a crash, and restarts the ranks. Signalled, it exits with 143.
        if _was_launched() and os.environ.get("LOCAL_RANK", "0") == "0" and os.getppid() == _parent:
            os.kill(_parent, signal.SIGTERM)
        sys.exit(0 if _was_launched() else INTERRUPTED)
