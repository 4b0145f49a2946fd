"""Lets a DeepSpeed JSON config name our optimizers."""

import torch

from sharded_sf import optim


def register_with_deepspeed() -> None:
    """After this, a config can say `"optimizer": {"type": "RefinedSFAdamW", "params": {...}}`."""
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    # Not Muon: both DeepSpeed and torch have their own under that name.
    for kind in optim.RefinedSFAdamW, optim.RefinedSFMuon, optim.Sophia, optim.SophiaGPlus, optim.StableAdamW:
        setattr(torch.optim, kind.__name__, kind)  # where DeepSpeed looks for a name that it does not know
        if kind not in ZERO_SUPPORTED_OPTIMIZERS:  # so that ZeRO needs no "zero_allow_untested_optimizer"
            ZERO_SUPPORTED_OPTIMIZERS.append(kind)
