"""Choosing the network interface for gloo.

Left alone, gloo listens on whatever address the host's own name resolves to. On Debian and Ubuntu that is 127.0.1.1,
which no other node can reach.
"""

import ipaddress
import os
import socket
from typing import Any

import psutil
import torch.distributed as dist

INTERFACE = "GLOO_SOCKET_IFNAME"
_ADDRESS_KEY = "sharded_sf/address of the store"


def gloo_interface(store: dist.Store, *, is_last_rank: bool) -> dict[str, str]:
    """Return the environment variable that makes gloo use the interface which leads to the job's store.

    Every rank calls this. The result is empty if the user has chosen an interface, or if the store is not on a network.
    """
    # The store's own node may resolve its name to a loopback address. The last rank is on another node, if any is.
    if is_last_rank:
        store.set(_ADDRESS_KEY, _address_of(store))
    address = store.get(_ADDRESS_KEY).decode()
    interface = address and INTERFACE not in os.environ and _interface_towards(address)
    return {INTERFACE: interface} if interface else {}


def _address_of(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return ""
    addresses = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_STREAM)
    return str(min(addresses, key=lambda found: found[0] != socket.AF_INET)[4][0])


def _interface_towards(address: str) -> str | None:
    family = socket.AF_INET if ipaddress.ip_address(address).version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this only looks up the route, and sends nothing
        own_address = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if own_address in (each.address for each in entries)), None)
