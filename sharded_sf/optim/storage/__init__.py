"""The three ways to keep z, x and v."""

from sharded_sf.optim.storage.base import Storage
from sharded_sf.optim.storage.full import Full
from sharded_sf.optim.storage.lean import Compact, Lean

STORAGES: dict[str, type[Storage]] = {"full": Full, "lean": Lean, "compact": Compact}
