"""How long a run lasts: a number of steps, a number of tokens, or until it is stopped."""

import math
from bisect import bisect_left

from sharded_sf.pretrain.checkpoints import Progress
from sharded_sf.pretrain.config import TrainConfig


def tokens_after(config: TrainConfig, progress: Progress, steps: int) -> int:
    """Count the tokens that a run will have trained on, that many steps from now."""
    return progress.tokens + config.tokens_in_steps(steps, after_batch=progress.batch)


def last_step(config: TrainConfig, progress: Progress) -> int | None:
    """Return the step at which the budget is spent, or None for a run that has no budget."""
    if config.tokens is None:
        return config.steps
    possible = range(math.ceil(config.tokens) + 1)
    return progress.step + bisect_left(possible, config.tokens, key=lambda steps: tokens_after(config, progress, steps))


def describe_length(config: TrainConfig, progress: Progress) -> str:
    if (end := last_step(config, progress)) is None:
        return "until it is stopped"
    return f"{end:,} steps, {tokens_after(config, progress, end - progress.step):,} tokens"
