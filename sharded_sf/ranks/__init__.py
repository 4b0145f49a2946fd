"""Passing Python objects between the ranks of a job, with no GPU involved."""

from sharded_sf.ranks.tree import Ranks, default_timeout

__all__ = ["Ranks", "default_timeout"]
