"""Keeping attention inside each document, through the packed positions of `transformers`."""

from collections.abc import Callable
from typing import Any

import torch

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.parallel import Parallel

_TRIAL_LENGTH = 4  # of each of two documents


def packed_positions(tokens: torch.Tensor, end_of_text: int) -> torch.Tensor:
    """Number each row's tokens from 0, and from 0 again at each end-of-text token.

    That token opens the next document, so no label is predicted from the document before.
    """
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return places - (places * (tokens == end_of_text)).cummax(dim=1).values


def require_separate_documents(
    forward: Callable[[torch.Tensor], Any], parallel: Parallel, description: Any, tokenizer: Tokenizer
) -> None:
    """Refuse a model in which a change to one document shows in the next. Every rank calls this.

    Many models and kinds of attention take positions and mask nothing, so only a trial can tell.
    """
    # Some kernels honour packed positions in a single row only, so the trial has several if training will.
    rows = min(2, parallel.config.micro_batch_size)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(tokenizer.size - 1, (2, rows, 2 * _TRIAL_LENGTH), generator=generator)
    tokens += tokens >= tokenizer.end_of_text
    tokens[..., _TRIAL_LENGTH] = tokenizer.end_of_text
    tokens[1, :, _TRIAL_LENGTH:] = tokens[0, :, _TRIAL_LENGTH:]
    one, other = (forward(each.to(parallel.device)).logits[:, _TRIAL_LENGTH:].float() for each in tokens)
    # Experts multiply the tokens that they are sent together, so their rounding depends on the neighbours.
    has_experts = any("expert" in name for name, _ in parallel.model.named_parameters())
    rounding = (1e-2 if parallel.in_bf16 else 1e-5) if has_experts else 0.0
    leaks = (one - other).norm() > rounding * one.norm()
    if cluster.sum_over_ranks(leaks.float()[None])[0]:
        raise ConfigError(
            f"{description.model_type} lets a document see the one before it in spite of packed positions, so it "
            "would ignore mask_documents: use another model, or sdpa attention"
        )
