"""Making a stage of a save or a load succeed on all ranks, or fail on all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sharded_sf.format.errors import CheckpointError, some_of
from sharded_sf.ranks import Ranks


class _Failures(NamedTuple):
    ranks: list[int]
    message: str  # the first one's: a message can be long, and the ranks many


@contextmanager
def together(ranks: Ranks) -> Iterator[None]:
    """Run a block that succeeds on all ranks, or raises on all.

    All ranks leave the block at once, and all raise if any did. It must hold no collective.
    """
    failure, own = None, _Failures([], "")
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        failure, own = error, _Failures([ranks.rank], message)
    failed, message = ranks.all_reduce(own, _merged)
    if failed:
        place = f" (on rank {some_of(failed)} of {ranks.size})" if ranks.size > 1 else ""
        raise CheckpointError(message + place) from failure


def _merged(one: _Failures, other: _Failures) -> _Failures:
    first = min((each for each in (one, other) if each.ranks), default=one)
    return _Failures(sorted(one.ranks + other.ranks), first.message)
