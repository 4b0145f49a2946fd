"""Ending a rank that waits for one which has died. Under NCCL it would otherwise wait for many minutes."""

import atexit
import contextlib
import faulthandler
import os
import sys
import threading
from collections.abc import Iterator

import torch.distributed as dist

from sharded_sf.pretrain.rendezvous import REPLACED
from sharded_sf.pretrain.stopping import FAILED

_POLL_SECONDS = 2

_needs_the_others = threading.Event()


@contextlib.contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """End this rank, and print where it stood, if the block takes so long that another must have died."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)
    _needs_the_others.set()
    try:
        yield
    finally:
        _needs_the_others.clear()
        faulthandler.cancel_dump_traceback_later()


def watch_attempt(store: dist.Store) -> None:
    """From now on, end this rank as soon as the attempt's store shows that another has died."""
    exiting = threading.Event()

    def watch() -> None:
        while not exiting.wait(_POLL_SECONDS):
            if cause := _cause_to_end(store):
                print(f"error: {cause}, so rank {os.environ['RANK']} ends too", file=sys.stderr, flush=True)
                os._exit(FAILED)

    def stop() -> None:
        exiting.set()
        thread.join(_POLL_SECONDS)  # a thread that is inside torch as Python exits would abort the process

    thread = threading.Thread(target=watch, name="watch_attempt", daemon=True)
    thread.start()
    atexit.register(stop)


def _cause_to_end(store: dist.Store) -> str | None:
    try:
        return f"rank {store.get(REPLACED).decode()} has been started anew" if store.check([REPLACED]) else None
    except dist.DistError:
        return "rank 0 has gone" if _needs_the_others.is_set() else None  # or else it may simply have finished
