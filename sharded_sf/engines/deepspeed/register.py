"""Lets a DeepSpeed JSON config name our optimizers."""

from functools import wraps
from typing import Any

import torch

from sharded_sf import engines, optim
from sharded_sf.engines.wrapping import Method
from sharded_sf.optim.base import KernelOptimizer


def register_with_deepspeed() -> None:
    """After this, a config can say `"optimizer": {"type": "RefinedSFAdamW", "params": {...}}`.

    An engine that makes its optimizer so attaches it too.
    """
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    if optim.RefinedSFAdamW not in ZERO_SUPPORTED_OPTIMIZERS:
        DeepSpeedEngine.__init__ = _attaching(DeepSpeedEngine.__init__)
    for kind in optim.RefinedSFAdamW, optim.Sophia, optim.SophiaGPlus, optim.StableAdamW:
        setattr(torch.optim, kind.__name__, kind)  # where DeepSpeed looks for a name that it does not know
        if kind not in ZERO_SUPPORTED_OPTIMIZERS:  # so that ZeRO needs no "zero_allow_untested_optimizer"
            ZERO_SUPPORTED_OPTIMIZERS.append(kind)


def _attaching(initialize: Method) -> Method:
    @wraps(initialize)
    def initialize_and_attach(engine: Any, *args: Any, **kwargs: Any) -> None:
        initialize(engine, *args, **kwargs)
        if engine.client_optimizer is None and isinstance(engine.basic_optimizer, KernelOptimizer):
            engines.attach(engine, engine.optimizer)

    return initialize_and_attach
