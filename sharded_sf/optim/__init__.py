"""The optimizers: their state, modes and storage, and how they find and follow their model."""

from sharded_sf.optim.adamw import RefinedSFAdamW
from sharded_sf.optim.muon import Muon, RefinedSFMuon
from sharded_sf.optim.schedule_free import ScheduleFree, averaged, unaveraged
from sharded_sf.optim.sophia import Sophia, SophiaGPlus, estimating_hessian
from sharded_sf.optim.stable_adamw import StableAdamW

__all__ = [
    "Muon",
    "RefinedSFAdamW",
    "RefinedSFMuon",
    "ScheduleFree",
    "Sophia",
    "SophiaGPlus",
    "StableAdamW",
    "averaged",
    "estimating_hessian",
    "unaveraged",
]
