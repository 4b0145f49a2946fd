"""Checks of the ranks: that they meet, that a collective is right, and that none is slow."""

import math
import os
import socket
import statistics
from operator import add, or_

import torch
import torch.distributed as dist

from sharded_sf.check.findings import CheckFailed
from sharded_sf.check.timing import best_seconds, own_device
from sharded_sf.format.errors import some_of
from sharded_sf.ranks import Ranks

MEETING_REMEDY = (
    "Start every node with the same NODES, MAIN_ADDRESS and MAIN_PORT, and open all TCP ports between them. If the "
    "nodes have several networks, name one in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
)
ALL_REDUCE_REMEDY = "Do not train on these nodes. Run nccl-tests on them, and leave out the node that fails."
PACE_REMEDY = "Every step waits for that rank. Look for another process, a throttled GPU or a bad link on its node."

SLOW = 3  # times the median rank's time
_MESSAGE_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}
_MATRIX_SIDE = {"cpu": 512, "cuda": 4096}
_LEAST_DELAY = 0.005  # seconds; shorter ones are the noise of a busy host


def check_meeting() -> str:
    ranks, device = Ranks(), own_device()
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if ranks.size == 1:
        return f"one process on {device_name}"
    present = torch.ones(1, device=device)
    dist.all_reduce(present)
    counts = {
        dist.get_backend(): int(present),
        "gloo for objects": ranks.all_reduce(1, add),
        "gloo for saves": ranks.for_background().all_reduce(1, add),
    }
    hosts = ranks.all_reduce({socket.gethostname()}, or_)
    for backend, count in counts.items():
        if count != ranks.size:
            raise CheckFailed(f"{backend} reaches {count} of the {ranks.size} ranks")
    place = f"{len(hosts)} host{'s' * (len(hosts) > 1)} ({device_name})"
    return f"{ranks.size} ranks on {place}, over {', '.join(counts)}"


def check_all_reduce() -> str:
    ranks, device = Ranks(), own_device()
    if ranks.size == 1:
        return "one process has nothing to reduce"
    # Small whole numbers, whose sum is exact in any order.
    pattern = (torch.arange(_MESSAGE_ELEMENTS[device.type], device=device) % 31).float()
    values = pattern * (ranks.rank % 7 + 1)
    dist.all_reduce(values)
    wrong = int((values != pattern * sum(rank % 7 + 1 for rank in range(ranks.size))).sum())
    seconds = best_seconds(lambda: dist.all_reduce(values.zero_()))
    if wrong:
        raise CheckFailed(f"{wrong:,} of {len(values):,} elements of the sum are wrong")
    bus_bandwidth = 2 * (ranks.size - 1) / ranks.size * values.nbytes / seconds
    return f"exact; {bus_bandwidth / 1e9:.3g} GB/s of bus bandwidth for {values.nbytes >> 20} MiB"


def check_pace() -> str:
    ranks = Ranks()
    if ranks.size == 1:
        return "one process waits for no other"
    times = ranks.gather((socket.gethostname(), _arithmetic_seconds(), _link_seconds(ranks)))
    return ranks.on_main(lambda: _judge_pace(times))


def _judge_pace(times: list[tuple[str, float, float]]) -> str:
    hosts, arithmetic, links = zip(*times, strict=True)
    worst = []
    for what, seconds in ("arithmetic", arithmetic), ("transfers", links):
        usual = statistics.median_low(seconds)
        limit = max(SLOW * usual, usual + _LEAST_DELAY)
        if slow := [f"{rank} (on {hosts[rank]})" for rank, own in enumerate(seconds) if own > limit]:
            raise CheckFailed(f"rank {some_of(slow)} takes up to {max(seconds) / usual:.1f}× the usual time for {what}")
        worst.append(f"{max(seconds) / usual:.2f}× for {what}")
    return f"over the median rank's time: {', '.join(worst)}"


def _arithmetic_seconds() -> float:
    device = own_device()
    matrix = torch.ones(_MATRIX_SIDE[device.type], _MATRIX_SIDE[device.type], device=device)
    return best_seconds(lambda: matrix @ matrix, rounds=10)


def _link_seconds(ranks: Ranks) -> float:
    """Trade a message with each of two neighbours, and return the better time: only a slow rank has two slow links.

    With several nodes, both neighbours are on other nodes, so that all ranks time the same kind of link.
    """
    on_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    stride = on_a_node if on_a_node < ranks.size else 1
    device = own_device() if dist.get_backend() == "nccl" else torch.device("cpu")
    message, best = torch.zeros(_MESSAGE_ELEMENTS[device.type], device=device), math.inf
    for turn in 0, 1:
        sends_first = (ranks.rank // stride + turn) % 2 == 0
        neighbour = ranks.rank + (stride if sends_first else -stride)
        if 0 <= neighbour < ranks.size:
            best = min(best, _round_trip_seconds(message, neighbour, sends_first))
        ranks.all_reduce(False, or_)
    return best


def _round_trip_seconds(message: torch.Tensor, neighbour: int, sends_first: bool) -> float:
    transfers = (dist.send, dist.recv) if sends_first else (dist.recv, dist.send)
    return best_seconds(lambda: [transfer(message, neighbour) for transfer in transfers])
