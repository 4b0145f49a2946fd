"""The optimizers: their state, modes and storage, and what they need from an engine."""

from sharded_sf.optim.schedule_free import RefinedSFAdamW, averaged
from sharded_sf.optim.sophia import Sophia, SophiaGPlus, estimating_hessian
from sharded_sf.optim.stable_adamw import StableAdamW

__all__ = ["RefinedSFAdamW", "Sophia", "SophiaGPlus", "StableAdamW", "averaged", "estimating_hessian"]
