"""Joining the ranks of a launch, and passing Python objects between them."""

import contextlib
import faulthandler
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sharded_sf.pretrain.errors import ConfigError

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
    timeout = timedelta(seconds=timeout_seconds)
    store, own_rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    # The launcher's store outlives a restart, and still holds the addresses of the ranks that died.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    on_gpu = uses_gpu()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=world_size, timeout=timeout)
    _host_group(timeout)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def uses_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true")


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


_host_groups: dict[Any, Any] = {}


def _host_group(timeout: timedelta | None = None) -> Any:
    """A gloo group, so that passing an object never waits for a GPU."""
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
    return _host_groups[dist.group.WORLD]


def deal(make_shares: Callable[[], Sequence[T]]) -> T:
    """Call a function on rank 0 and give each rank its item of the result. Its error is raised on all."""
    if size() == 1:
        return make_shares()[0]
    shares: list[Any] | None = None
    if rank() == 0:
        try:
            shares = list(make_shares())
        except Exception as error:
            shares = [error] * size()
    received: list[Any] = [None]
    dist.scatter_object_list(received, shares, src=0, group=_host_group())
    share = shares[0] if shares else received[0]  # rank 0's own error keeps its traceback
    if isinstance(share, Exception):
        raise share
    return share


def on_main(function: Callable[[], T]) -> T:
    """Call a function on rank 0 alone. Every rank waits for it, and gets its result or its error."""
    return deal(lambda: [function()] * size())


def summed(values: torch.Tensor) -> list[Any]:
    """The sum of a tensor over the ranks, on the host."""
    if size() > 1:
        dist.all_reduce(values)
    return values.tolist()


@contextlib.contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """End this rank, and print where it stood, if the block takes so long that another must have died.

    The engines make process groups with time-outs of their own, so only this holds under all of them.
    """
    if size() == 1:
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
