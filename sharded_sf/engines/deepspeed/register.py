"""Lets a DeepSpeed JSON config name our optimizers."""

import torch

from sharded_sf import optim


def register_with_deepspeed() -> None:
    """After this, a config can say `"optimizer": {"type": "RefinedSFAdamW", "params": {...}}`."""
    for kind in optim.RefinedSFAdamW, optim.Sophia, optim.SophiaGPlus, optim.StableAdamW:
        setattr(torch.optim, kind.__name__, kind)  # where DeepSpeed looks for a name that it does not know
