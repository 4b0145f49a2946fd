"""Running an iterator ahead of its reader."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Yield the same items, made on a thread up to `depth` ahead. An error is raised in its item's place."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")

    def make_next() -> T | None:
        return next(items, None)

    try:
        pending = deque(pool.submit(make_next) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(make_next))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
