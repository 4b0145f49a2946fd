"""How long a run lasts: a number of steps, a number of tokens, or until it is stopped."""

import math
from collections.abc import Iterator

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import Batch


def tokens_in(batch: Batch, config: TrainConfig) -> int:
    """Count the tokens that all ranks together train on, given one rank's rows of a batch."""
    return len(batch.tokens) * cluster.size() * config.context


def last_step(config: TrainConfig, step: int, tokens: int, batch_tokens: int) -> int | None:
    """Return the step at which a run ends, if it has trained on `tokens` in `step` steps and its batch stays as is.

    A run with no budget has no last step.
    """
    if config.tokens is None:
        return config.steps
    return step + max(0, -((tokens - math.ceil(config.tokens)) // batch_tokens))


def within_budget(batches: Iterator[Batch], config: TrainConfig, step: int, tokens: int) -> Iterator[Batch]:
    """Yield the batches that are left after `step` steps and `tokens` tokens, and read none beyond them."""
    while last_step(config, step, tokens, config.batch_tokens) != step and (batch := next(batches, None)):
        step, tokens = step + 1, tokens + tokens_in(batch, config)
        yield batch


def describe_budget(config: TrainConfig) -> str:
    if config.tokens is not None:
        return f"{math.ceil(config.tokens):,} tokens"
    return "until it is stopped" if config.steps is None else f"{config.steps:,} steps"
