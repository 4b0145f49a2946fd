"""The ways in which a run ends early."""


class TrainingError(Exception):
    """A failure whose message says all that the user needs, with no traceback."""

    on_every_rank = True


class ConfigError(TrainingError):
    """The options are wrong, or do not fit the launch or the run that they resume."""


class DataError(TrainingError):
    """A source is missing, empty or malformed."""


class TokenError(DataError):
    """A token file holds an id outside the vocabulary. Only the rank that read it knows."""

    on_every_rank = False


class DivergedError(TrainingError):
    """The gradients or the validation loss are no longer finite."""


class Interrupted(Exception):
    """A signal or the time limit stopped the run. It is saved, and the same command resumes it."""
