"""Ranks that must switch together meet first, in the process group's store.

A collective would not do: if one rank came alone, it would pair up with whatever collective the others ran next.
"""

import logging
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from sharded_sf.ranks import default_timeout

PATIENCE = timedelta(seconds=30)  # before a waiting rank says why

_meetings_held: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def meet_to_switch(point: str) -> None:
    """Return once every rank has come to switch to `point`. Raise at the default process group's time-out."""
    world = dist.group.WORLD
    if world is None or world.size() == 1:
        return
    store, number, timeout = world.get_group_store(), _meetings_held.get(world, 0), default_timeout()
    count, done = _keys(number, point)
    if store.add(count, 1) == world.size():
        store.set(done, "")
        for key in (*_keys(number - 1, "x"), *_keys(number - 1, "y")):  # every rank has left the last meeting
            store.delete_key(key)
    elif not _appears(store, done, min(PATIENCE, timeout)):
        reason = (
            f"Rank {world.rank()} is waiting for the other ranks to switch the weights to {point}; "
            f"{store.add(count, 0)} of {world.size()} have come. Under ZeRO and FSDP1, every rank must call "
            "state_dict(), save_pretrained() or an evaluation. For one rank to do that alone, put it inside "
            "`with sharded_sf.averaged(optimizer):`, and have every rank enter that block."
        )
        logging.getLogger(__name__).warning(reason)
        if timeout <= PATIENCE or not _appears(store, done, timeout - PATIENCE):
            store.add(count, -1)
            raise TimeoutError(reason)
    _meetings_held[world] = number + 1


def _keys(number: int, point: str) -> tuple[str, str]:
    return f"sharded_sf/{number}/{point}/count", f"sharded_sf/{number}/{point}/done"


def _appears(store: Any, key: str, patience: timedelta) -> bool:
    try:
        store.wait([key], patience)
    except RuntimeError:  # each kind of store has its own error for a time-out
        return store.check([key])
    return True
