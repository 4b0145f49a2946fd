"""DeepSpeed's whole `engine.step()`, with bf16 weights and clipping, on one rank: `python -m benchmarks.zero`."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import sharded_sf
from benchmarks.common import DEVICE, llama, once, print_table

OPTIMIZERS = {
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "lean": partial(sharded_sf.RefinedSFAdamW, storage="lean"),
    "lean, fused_step=False": partial(sharded_sf.RefinedSFAdamW, storage="lean"),
    "full": sharded_sf.RefinedSFAdamW,
    "compact": partial(sharded_sf.RefinedSFAdamW, storage="compact"),
}
SHAPES = llama(8, 2048, 5632, 45000) if DEVICE == "cuda" else llama(12, 768, 2048, 50304)  # 503M, or 124M


class Weight(torch.nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(shape, dtype=torch.bfloat16) * 0.02)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss + (self.weight * self.weight).sum().float()


def peak_bytes(reset: bool = False) -> int:
    if DEVICE == "cuda":
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(stage: int, name: str) -> dict[str, float]:
    import deepspeed

    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.Sequential(*map(Weight, SHAPES))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000},
        "zero_allow_untested_optimizer": True,
    }
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=OPTIMIZERS[name](model.parameters()), config=config
    )
    if name != "fused AdamW":
        sharded_sf.attach(engine, optimizer, fused_step="False" not in name)
    seconds = []
    for _ in range(7):
        engine.backward(engine(torch.zeros((), device=DEVICE)))
        before = peak_bytes(reset=True)
        seconds.append(once(engine.step))
    return {"seconds": statistics.median(seconds[2:]), "peak": peak_bytes(), "rise": peak_bytes() - before}


def run() -> None:
    """Each engine has a process of its own, so that its memory can be told."""
    environment = {**os.environ, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    rows = []
    for stage in 2, 3:
        results = {}
        for name in OPTIMIZERS:
            command = [sys.executable, "-m", "benchmarks.zero", "--one", str(stage), name]
            output = subprocess.check_output(command, env=environment, text=True)
            result = results[name] = json.loads(re.findall(r'\{"seconds".*\}', output)[0])
            speed = results["fused AdamW"]["seconds"] / result["seconds"]
            memory = [f"{result[key] / 2**20:.0f}" for key in ("peak", "rise")]
            rows.append([f"ZeRO-{stage}", name, f"{result['seconds'] * 1e3:.3g}", f"{speed:.2f}×", *memory])
    size = sum(torch.Size(shape).numel() for shape in SHAPES) / 1e6
    header = ["Engine", "Optimizer", "ms", "Speed", "Peak, MiB", "of it, the step's own"]
    print_table(f"engine.step() with {size:.0f}M parameters", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, metavar=("STAGE", "OPTIMIZER"), help="measure one engine, and print JSON")
    if one := parser.parse_args().one:
        print(json.dumps(measure(int(one[0]), one[1])))
    else:
        run()
