"""RefinedSFMuon on two ranks beside the other sharded Muons, and its plan on many: `python -m benchmarks.muon`.

What an optimizer adds to an iteration is the iteration's time less that of one with an optimizer that does nothing.
DeepSpeed's Muon works during the backward pass, so its `step` alone would say too little.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sharded_sf
from benchmarks.common import DEVICE, print_table, synchronize
from sharded_sf.optim.matrices.plan import plan_rounds
from sharded_sf.optim.matrices.roles import MatrixStack

RANKS = 2
# By name: layers, width, and the width inside the feed-forward block.
MODELS = {
    "Llama, 85M in matrices": (12, 768, 2048),
    "wide and shallow, 38M": (3, 1000, 2900),
    "small, 3M": (4, 256, 704),
}
Iteration = Callable[[], None]


def matrix_shapes(width: int, hidden: int) -> list[tuple[int, int]]:
    return [(width, width)] * 4 + [(hidden, width)] * 2 + [(width, hidden)]


class Block(nn.Module):
    """A transformer block's weights, on so few tokens that the optimizer's time stands out."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.linears = nn.ModuleList(
            nn.Linear(inner, outer, bias=False) for outer, inner in matrix_shapes(width, hidden)
        )
        self.norm = nn.RMSNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        *square, gate, up, down = self.linears
        for linear in square:
            x = x + linear(x)
        return self.norm(x + down(gate(x) * up(x)))


class Model(nn.Module):
    def __init__(self, layers: int, width: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(4096, width)
        self.blocks = nn.Sequential(*(Block(width, hidden) for _ in range(layers)))

    def forward(self) -> torch.Tensor:
        x = self.blocks(self.embed(torch.randint(4096, (8,), device=DEVICE)))
        return (x * torch.randn_like(x)).mean()


class Idle(torch.optim.Optimizer):
    def __init__(self, params: Any) -> None:
        super().__init__(params, {"lr": 0.0})

    def step(self, closure: None = None) -> None:
        pass


def under_zero(stage: int, sizes: tuple[int, int, int], name: str) -> Iteration:
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    model, zero = Model(*sizes), {"stage": stage, "reduce_bucket_size": 20_000_000}
    # Its Muon clips after it orthogonalises, so clipping is off for all.
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "bf16": {"enabled": True}}
    config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    if name == "DeepSpeed's Muon":
        config["optimizer"] = {"type": "Muon", "params": {"lr": 1e-3, "torch_adam": True}}
        zero["reduce_scatter"] = stage < 3  # it forbids this under stage 3
        engine, *_ = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)
    else:
        optimizer = (Idle if name == "idle" else sharded_sf.RefinedSFMuon)(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def iteration() -> None:
        engine.backward(engine())
        engine.step()

    return iteration


def under_fsdp2(sizes: tuple[int, int, int], name: str) -> Iteration:
    model, mesh = Model(*sizes), init_device_mesh(DEVICE, (RANKS,), mesh_dim_names=("dp_shard",))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    matrices = {key: weight for key, weight in model.named_parameters() if "linears" in key}
    rest = [weight for key, weight in model.named_parameters() if key not in matrices]
    if name == "torch.optim.Muon":
        optimizers = [torch.optim.Muon(matrices.values()), torch.optim.AdamW(rest, fused=True)]
    elif name == "torchtitan's DistMuon":
        optimizers = [dist_muon(matrices, sizes[0]), torch.optim.AdamW(rest, fused=True)]
    else:
        optimizers = [(Idle if name == "idle" else sharded_sf.RefinedSFMuon)(model.parameters())]

    def iteration() -> None:
        model().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()

    return iteration


def dist_muon(matrices: dict[str, nn.Parameter], layers: int) -> torch.optim.Optimizer:
    from torchtitan.distributed.flex_shard import BucketConfig, ComputeLayout, DistMuon, Owned

    return DistMuon(
        [{"params": list(matrices.values()), "param_names": list(matrices)}],
        compute_sharding_by_fqn=dict.fromkeys(
            matrices, ComputeLayout({"dp_shard": Owned()}, compute_dtype=torch.bfloat16)
        ),
        bucket_configs=[BucketConfig((f"blocks.{layer}.*",)) for layer in range(layers)],
    )


def added_seconds(iterations: dict[str, Iteration], rounds: int) -> dict[str, float]:
    """The contestants take turns. The first round compiles, and is left out."""
    times: dict[str, list[float]] = {name: [] for name in iterations}
    for _ in range(rounds + 1):
        for name, iteration in iterations.items():
            dist.barrier()
            start = time.perf_counter()
            iteration()
            synchronize()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    return {name: seconds - medians["idle"] for name, seconds in medians.items()}


def on_rank(rank: int, store: str, only: str, rounds: int) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank % max(1, torch.cuda.device_count()) if DEVICE == "cuda" else rank)
    )
    os.environ.update(WORLD_SIZE=str(RANKS))
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // RANKS))
    backend = "nccl" if torch.cuda.device_count() >= RANKS else "gloo"
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=RANKS)
    engines = {
        "ZeRO-2": (lambda *args: under_zero(2, *args), ["DeepSpeed's Muon"]),
        "ZeRO-3": (lambda *args: under_zero(3, *args), ["DeepSpeed's Muon"]),
        "FSDP2": (under_fsdp2, ["torch.optim.Muon", "torchtitan's DistMuon"]),
    }

    def rows() -> Iterator[list[str]]:
        for (model, sizes), (engine, (build, peers)) in product(MODELS.items(), engines.items()):
            if only in f"{model} {engine}":
                added = added_seconds({name: build(sizes, name) for name in ("idle", "ours", *peers)}, rounds)
                for peer in peers:
                    times = [f"{added[name] * 1e3:.0f}" for name in ("ours", peer)]
                    yield [model, engine, peer, *times, f"{added['ours'] / added[peer]:.2f}"]

    header = ["Model", "Engine", "Peer", "Ours, ms", "The peer, ms", "Ours over the peer's"]
    print_table("What the optimizer adds to an iteration on two ranks", header, rows()) if rank == 0 else list(rows())
    dist.destroy_process_group()


def simulate() -> None:
    """The real plan for the 7B config's matrices, evenly sharded. A piece goes out and back, in bf16."""
    shapes = matrix_shapes(4096, 11008) * 32
    stacks = {f"matrix {number}": MatrixStack(1, *shape) for number, shape in enumerate(shapes)}
    total, rows = sum(rows * columns for rows, columns in shapes), []
    for ranks in 8, 64, 1024:
        rounds = plan_rounds(stacks, ranks)
        jobs = [[job for owners in rounds for job in owners[rank]] for rank in range(ranks)]
        costs, owned = ([sum(getattr(job, name) for job in own) for own in jobs] for name in ("cost", "numel"))
        sent = [2 * ((total - own) / ranks + own * (1 - 1 / ranks)) / 1e6 for own in owned]
        balance = f"{max(costs) / statistics.fmean(costs):.2f}", f"{2 * max(costs) / 1e12:.1f}"
        rows.append(
            [ranks, sum(map(bool, jobs)), len(rounds), *balance, f"{statistics.fmean(sent):.0f}", f"{max(sent):.0f}"]
        )
    header = ["Ranks", "Owners", "Rounds", "Most work over the mean", "Most work, TFLOP", "Sent, mean MB", "most MB"]
    print_table("The plan for the 7B config, for each rank and step", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the models or engines whose names hold this")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    simulate()
    with tempfile.TemporaryDirectory() as folder:
        address = (Path(folder) / "store").as_uri()
        torch.multiprocessing.spawn(on_rank, (address, arguments.only, arguments.rounds), nprocs=RANKS)
