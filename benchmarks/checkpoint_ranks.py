"""The part of the checkpoint benchmark that needs ranks: live saves and loads, and the peers' input files."""

import gc
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import sharded_sf
from benchmarks.checkpoints import RANKS, USUAL_TENSORS, Cost, evict, matrix_shape


class Layer(torch.nn.Module):
    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(shape))

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss + self.weight.square().mean()


def stepped(engine: str, kind: Any, nbytes: int) -> tuple[Any, Any]:
    model: Any = torch.nn.Sequential(*(Layer(matrix_shape(nbytes, USUAL_TENSORS)) for _ in range(USUAL_TENSORS)))
    if engine == "FSDP2":
        for module in (*model, model):
            fully_shard(module)
    optimizer = kind(model.parameters())
    if engine != "FSDP2":
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": int(engine[-1]), "reduce_bucket_size": 10**7},
        }
        model, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if kind is sharded_sf.RefinedSFAdamW:
        sharded_sf.attach(model, optimizer)
    loss = model(torch.zeros(()))
    loss.backward() if engine == "FSDP2" else model.backward(loss)
    (optimizer if engine == "FSDP2" else model).step()
    model.zero_grad()
    return model, optimizer


def engine_save(path: Path, model: Any, optimizer: Any) -> None:
    if isinstance(model, deepspeed.DeepSpeedEngine):
        model.save_checkpoint(path, tag="step")
        os.sync()
    else:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)


def engine_load(path: Path, model: Any, optimizer: Any) -> None:
    if isinstance(model, deepspeed.DeepSpeedEngine):
        model.load_checkpoint(path)
        return
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def memory(key: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024


def measure(operation: Callable[..., Any], path: Path, *args: Any, **options: Any) -> tuple[Cost, Any]:
    """The time until the last rank is done, from a cold cache, and how far rank 0's memory rose."""
    evict(path)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    dist.barrier()
    before, start = memory("VmRSS"), time.perf_counter()
    result = operation(path, *args, **options)
    dist.barrier()
    return Cost(time.perf_counter() - start, max(0, memory("VmHWM") - before)), result


def taking_turns(theirs: Path, ours: Path, *run: Any, rounds: int = 3) -> dict[str, Cost]:
    """Return the median cost of each save and load, because a disk's speed varies from one minute to the next."""
    operations = {
        "their save": (engine_save, theirs),
        "their load": (engine_load, theirs),
        "our save": (sharded_sf.save_checkpoint, ours),
        "our load": (sharded_sf.load_checkpoint, ours),
    }
    costs: dict[str, list[Cost]] = {name: [] for name in operations}
    for _ in range(rounds):
        for name, operation in operations.items():
            if name.endswith("save") and dist.get_rank() == 0:  # so that both saves find the disk in the same state
                shutil.rmtree(theirs, ignore_errors=True)
                shutil.rmtree(ours, ignore_errors=True)
                os.sync()
            costs[name].append(measure(*operation, *run)[0])
    return {name: sorted(each)[rounds // 2] for name, each in costs.items()}


def on_rank(rank: int, folder: Path, nbytes: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // RANKS))
    deepspeed.utils.logger.setLevel(logging.ERROR)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    costs, theirs, ours = {}, folder / "theirs", folder / "sharded"
    for engine in ("ZeRO-2", "FSDP2"):  # the converters know only AdamW, whose state is as large as ours
        engine_save(folder / engine, *stepped(engine, torch.optim.AdamW, nbytes))
    for engine in ("ZeRO-2", "FSDP2", "ZeRO-3"):
        run = stepped(engine, sharded_sf.RefinedSFAdamW, nbytes)
        costs |= {f"{engine} {name}": cost for name, cost in taking_turns(theirs, ours, *run).items()}
    costs["background"], pending = measure(sharded_sf.save_checkpoint, ours, *run, blocking=False)
    pending.wait()
    if rank == 0:
        (folder / "costs.json").write_text(json.dumps(costs))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(on_rank, (Path(sys.argv[1]), int(sys.argv[2])), nprocs=RANKS)
