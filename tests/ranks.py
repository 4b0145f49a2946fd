"""Real ranks that stay alive between tests, so that a case does not pay for a spawn."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import traceback
from datetime import timedelta

TIMEOUT = 300
DEVICE = os.environ.get("SHARDED_SF_TEST_DEVICE", "cpu")  # `make test-gpu` makes it "cuda"

# Ranks are forked from a process that has made these slow imports once. On a GPU, they could start CUDA too early.
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "accelerate", "transformers.modeling_utils", "deepspeed"]
multiprocessing.set_forkserver_preload(_PRELOADED if DEVICE == "cpu" else [])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def reset_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]


def _forget_earlier_optimizers():
    """DeepSpeed keeps old optimizers alive. Each would search for its model in every later forward pass."""
    from sharded_sf.optim import search, successors

    successors._all_hooks.clear()
    for stale in search._HOOK.searches:
        stale.stop()


def _serve(rank, size, port, pipe):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        OMP_NUM_THREADS="1",
    )
    import torch

    torch.set_num_threads(1)
    backend = "gloo"
    if DEVICE == "cuda":  # NCCL needs a GPU for each rank; gloo ranks can share one
        backend = "nccl" if size <= torch.cuda.device_count() else "gloo"
        os.environ["LOCAL_RANK"] = str(rank % torch.cuda.device_count())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group(backend, timeout=timedelta(seconds=TIMEOUT))
    while True:
        function, args, kwargs = pipe.recv()
        if "accelerate" in sys.modules:
            reset_accelerate()
        if "sharded_sf.optim.successors" in sys.modules:
            _forget_earlier_optimizers()
        gc.collect()
        gc.freeze()  # DeepSpeed collects garbage many times as it starts, and should not walk all that came before
        try:
            os.environ["WORLD_SIZE"] = str(size)  # Lightning deletes it when it is done
            torch.distributed.group.WORLD.set_timeout(timedelta(seconds=TIMEOUT))  # the trainer sets its own
            pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, f"on rank {rank} of {size}:\n{traceback.format_exc()}"))


class Ranks:
    """`Ranks(2).run(function, *args)` calls a module-level function on each rank and lists the results."""

    def __init__(self, size):
        self.size = size
        self.processes, self.pipes = [], []

    def run(self, function, *args, **kwargs):
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((function, args, kwargs))
            return self._collect()
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, port, theirs), daemon=True)
            process.start()
            self.processes.append(process)
            self.pipes.append(ours)

    def _collect(self):
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, "the ranks hang"
            for pipe in ready:
                succeeded, results[pipe] = pipe.recv()
                assert succeeded, results[pipe]
        return [results[pipe] for pipe in self.pipes]
