"""The error that a checkpoint raises, and the checks on JSON from disk that raise it."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Annotated, Any, TypeVar

import msgspec

T = TypeVar("T")

MAX_COUNT = 2**56  # of elements or bytes; products with an element's size still fit 64 bits
MAX_DIMENSIONS = 32

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read, written or used as asked. The message names the cause."""


@contextmanager
def naming_errors(subject: str | PathLike[str]) -> Iterator[None]:
    """Put the name of a file or a tensor in front of what goes wrong with it."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{subject}: {error}") from error.__cause__
    except OSError as error:
        raise CheckpointError(f"{subject}: {error.strerror or error}") from error


def expect(value: Any, kind: type[T], what: str) -> T:
    """Return parsed JSON as a `kind`, whose annotations say what is allowed at every depth."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{what} is not valid: {error}") from None


def expect_keys(record: dict[str, Any], keys: Iterable[str], what: str) -> None:
    """Require keys for which `expect` would otherwise take a field's default."""
    if missing := set(keys) - record.keys():
        raise CheckpointError(f"{what} lacks {', '.join(sorted(missing))}")


def one_of(choices: Iterable[str]) -> msgspec.Meta:
    """Annotate a string that must be one of some plain words."""
    return msgspec.Meta(pattern=rf"\A({'|'.join(choices)})\Z")


def expect_count(value: Any, what: str, limit: int = MAX_COUNT) -> int:
    if type(value) is not int or not 0 <= value <= limit:
        raise CheckpointError(f"{what} should be an integer from 0 to {limit}, not {reprlib.repr(value)}")
    return value


def expect_shape(value: Any, what: str) -> tuple[int, ...]:
    return expect(value, Shape, what)


def expect_choice(value: Any, choices: Any, what: str) -> str:
    if expect(value, str, what) not in choices:
        raise CheckpointError(f"{what} should be one of {', '.join(choices)}, not {reprlib.repr(value)}")
    return value


def some_of(names: Any, most: int = 5) -> str:
    """Return the first few names, for a message."""
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
