"""Timing work on this rank's device."""

import time
from collections.abc import Callable

import torch

from sharded_sf.pretrain import cluster


def own_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if cluster.uses_gpu() else torch.device("cpu")


def best_seconds(work: Callable[[], object], rounds: int = 5) -> float:
    """Return the shortest time of several rounds. The first pays for connections and compilation."""
    times = []
    for _ in range(rounds):
        _wait_for_device()
        start = time.perf_counter()
        work()
        _wait_for_device()
        times.append(time.perf_counter() - start)
    return min(times)


def _wait_for_device() -> None:
    if cluster.uses_gpu():
        torch.cuda.synchronize()
