"""Threads and progress bars for streaming. Reading, hashing and writing all release the GIL."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from sharded_sf.pieces import Piece

T = TypeVar("T")

# A thread holds a few buffers of JOB_BYTES, so these two bound the memory of every operation.
JOB_BYTES = 8 << 20
THREADS = min(8, 2 * (os.cpu_count() or 1))


def parts(piece: Piece, numel: int) -> Iterator[Piece]:
    """Cut a piece into parts of `numel` elements."""
    return (piece.part(start, start + numel) for start in range(0, piece.numel, numel))


def for_each(work: Callable[[T], object], jobs: Iterable[T]) -> None:
    """Do the jobs on several threads, drawing them one at a time. The first failure stops the rest."""
    queue, lock, stopped = iter(jobs), threading.Lock(), threading.Event()
    failures: list[BaseException] = []

    def drain() -> None:
        try:
            while not stopped.is_set():
                with lock:
                    job = next(queue, None)
                if job is None:
                    return
                work(job)
        except BaseException as error:
            failures.append(error)
            stopped.set()

    # Bare threads, because an executor refuses work once the interpreter has begun to exit, and a
    # background save must still finish then.
    threads = [threading.Thread(target=drain) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    finally:
        stopped.set()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]


def progress_bar(label: str | None, total_bytes: int) -> tqdm:
    """Return a progress bar, which is drawn only with a label, and only on a terminal."""
    hidden = None if label else True
    return tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, disable=hidden)
