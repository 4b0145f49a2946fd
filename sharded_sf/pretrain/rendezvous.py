"""How the ranks of a launch find each other, also after a restart or when a node has been replaced.

The launcher's store outlives the ranks, and keeps the addresses of those that died. So each attempt has a store of its
own, in rank 0, and the launcher's store only says where that is.
"""

import os
import resource
import secrets
import socket
import time
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from sharded_sf.format.errors import some_of
from sharded_sf.pretrain.errors import RendezvousError

REPLACED = "replaced"  # the key under which a new process tells an attempt that one of its ranks has died
_WHERE = "sharded_sf/store of the attempt"
_RETRY_SECONDS = 0.2
_FIRST_TRY = timedelta(seconds=5)


@dataclass(frozen=True)
class Attempt:
    """One start of all the ranks. Its name keeps its keys apart from those of any other store on the same port."""

    port: int
    name: str

    def connect(self, timeout: timedelta) -> dist.Store:
        """Return a new connection to the attempt's store. Raise `OSError` soon after the attempt has ended.

        Torch tries a closed port until its time is up, and the store can close at any moment. So torch gets short
        tries, each after a look at the port. They grow longer for the sake of a slow network.
        """
        host, one_try = os.environ["MASTER_ADDR"], min(_FIRST_TRY, timeout)
        while True:
            socket.create_connection((host, self.port), timeout.total_seconds()).close()
            try:
                client = dist.TCPStore(host, self.port, timeout=one_try)
            except dist.DistError:
                one_try *= 2
                if one_try > timeout:
                    raise
            else:
                client.set_timeout(timeout)
                return dist.PrefixStore(self.name, client)


def meet_the_ranks(rank: int, size: int, timeout: timedelta) -> tuple[Attempt, dist.Store]:
    """Return this attempt and its store, once every rank has come. Raise if some have not within the time-out."""
    try:
        launcher, *_ = next(dist.rendezvous("env://", timeout=timeout))
        attempt, store = _host(launcher, timeout) if rank == 0 else _find(launcher, rank, timeout)
        if store.add("arrivals", 1) == size:
            store.set("all have come", "")
        if rank == 0:
            store.set("missing", some_of(_missing_ranks(store, size), most=16))
        store.wait(["missing"], 2 * timeout)
        missing = store.get("missing").decode()
    except dist.DistError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RendezvousError(f"rank {rank} has no answer from rank 0, at {place}: {error}") from None
    if missing:
        raise RendezvousError(f"rank {missing} of {size} did not come within {timeout.total_seconds():g} seconds")
    return attempt, store


def _host(launcher: dist.Store, timeout: timedelta) -> tuple[Attempt, dist.Store]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a store has a socket for each client
    server = dist.TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True, timeout=timeout, wait_for_workers=False)
    attempt = Attempt(server.port, secrets.token_hex(8))
    store = dist.PrefixStore(attempt.name, server)
    store.add(_arrival_of(0), 1)
    launcher.set(_WHERE, f"{attempt.port} {attempt.name}")
    return attempt, store


def _find(launcher: dist.Store, rank: int, timeout: timedelta) -> tuple[Attempt, dist.Store]:
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        port, name = launcher.get(_WHERE).decode().split()
        attempt = Attempt(int(port), name)
        try:
            store = attempt.connect(timeout)
            if store.check([_arrival_of(0)]):
                if store.add(_arrival_of(rank), 1) == 1:
                    return attempt, store
                store.set(REPLACED, str(rank))  # its other ranks are stuck, waiting for the one that this replaces
        except (OSError, dist.DistError):
            pass  # that attempt is over, and rank 0 has not yet announced the next
        time.sleep(_RETRY_SECONDS)
    raise dist.DistError(f"it started no new attempt, or a firewall closes that attempt's port, {port}")


def _missing_ranks(store: dist.Store, size: int) -> list[int]:
    try:
        store.wait(["all have come"])
    except dist.DistStoreError:
        return [rank for rank in range(size) if not store.check([_arrival_of(rank)])]
    return []


def _arrival_of(rank: int) -> str:
    return f"arrived/{rank}"
