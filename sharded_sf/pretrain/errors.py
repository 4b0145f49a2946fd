"""The ways in which a run ends early."""

from collections.abc import Iterator
from contextlib import contextmanager


class TrainingError(Exception):
    """A failure whose message says all that the user needs, with no traceback."""

    on_every_rank = True


class ConfigError(TrainingError):
    """The options are wrong, or do not fit the launch or the run that they resume."""


class RendezvousError(TrainingError):
    """The ranks did not all meet."""

    on_every_rank = False


class DataError(TrainingError):
    """A source is missing, empty or malformed."""


class TokenError(DataError):
    """A token file holds an id outside the vocabulary. Only the rank that read it knows."""

    on_every_rank = False


class DivergedError(TrainingError):
    """The gradients or the validation loss are no longer finite."""


class Interrupted(Exception):
    """A signal or the time limit stopped the run. It is saved, and the same command resumes it."""


@contextmanager
def writing_to(place: object, kind: type[TrainingError] = TrainingError) -> Iterator[None]:
    """Turn a failure of the file system, such as a full disk, into an error that names the place."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write to {place}: {error}") from None
