"""Joining the ranks of a launch, and what the trainer asks of them all."""

import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.rendezvous import meet_the_ranks
from sharded_sf.pretrain.watchdog import watch_attempt
from sharded_sf.ranks import Ranks
from sharded_sf.ranks.network import gloo_interface

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join(timeout_seconds: float) -> None:
    """Start the process group, unless it runs already or this process is meant to be alone."""
    if dist.is_initialized():
        return
    if "WORLD_SIZE" not in os.environ:
        _refuse_separate_copies()
        return
    # DeepSpeed calls collectives by names that torch has deprecated, which would print at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    own_rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if uses_gpu():
        _take_own_gpu()
    timeout = timedelta(seconds=timeout_seconds)
    attempt, store = meet_the_ranks(own_rank, world_size, timeout)
    watch_attempt(attempt.connect(timeout))
    # For good, because on CPUs the engines make gloo groups of their own.
    os.environ.update(gloo_interface(store, is_last_rank=own_rank == world_size - 1))
    backend = "nccl" if uses_gpu() else "gloo"
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=world_size, timeout=timeout)
    Ranks().connect()


def _take_own_gpu() -> None:
    local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))) > gpus:
        raise ConfigError(
            f"this node starts {ranks} ranks, but each needs a GPU and it has {gpus}: "
            f"pass --num_processes to `accelerate launch`, with {gpus} for each node"
        )
    torch.cuda.set_device(local_rank)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def uses_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true")


def cores_for_a_rank() -> int:
    return max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _refuse_separate_copies() -> None:
    task_counts = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    several_tasks = any(int(os.environ.get(name, 1)) > 1 for name in task_counts)
    # Accelerate's launcher for one process sets both of these when it was asked for several.
    several_asked = {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys()
    if several_tasks or several_asked:
        raise ConfigError(
            "this launch asks for several processes but does not connect them, so they would not synchronise "
            "their gradients: use `accelerate launch` with --multi_gpu (on CPUs too), --use_deepspeed or "
            "--use_fsdp"
        )


def on_main(function: Callable[[], T]) -> T:
    """Call a function on rank 0 alone. Every rank waits for it, and gets its result or its error."""
    return Ranks().on_main(function)


def sum_over_ranks(values: torch.Tensor) -> list[Any]:
    """Return the sum of a tensor over the ranks, on the host."""
    if size() > 1:
        dist.all_reduce(values)
    return values.tolist()
