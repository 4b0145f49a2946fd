"""A whole training step through each route, beside fused AdamW, on one rank: `python -m benchmarks.routes`.

"Glue" is what sharded_sf runs besides the update: the hooks on the model and the engine, Trainer's `train()`, and the
callback. It is timed under cProfile, which slows it down, so the share is an upper bound.
"""

import argparse
import cProfile
import os
import pstats
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import sharded_sf
from benchmarks.common import DEVICE, print_table, synchronize

Optimizer = tuple[type[torch.optim.Optimizer], dict[str, Any]]
ADAMW: Optimizer = torch.optim.AdamW, {"lr": 1e-3, "fused": True}
OURS: Optimizer = sharded_sf.RefinedSFAdamW, {"lr": 1e-3}
BACKEND = "nccl" if DEVICE == "cuda" else "gloo"
PACKAGE = Path(sharded_sf.__file__).parent
MICRO_BATCHES, WARM_STEPS, PROFILED_STEPS = 2, 3, 3


class Job:
    """A model, its data, and a clock. A route calls `tick` after each step."""

    def __init__(self, optimizer: Optimizer, width: int, timed_steps: int) -> None:
        self.optimizer, self.ours = optimizer, optimizer is OURS
        self.steps = WARM_STEPS + timed_steps + PROFILED_STEPS
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": max(1, width // 64)}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_hidden_layers=4, **sizes)).to(DEVICE)
        self.tokens = torch.randint(0, 8192, (2, 128))
        self.profile, self.ticks = cProfile.Profile(), []

    def make_optimizer(self, model: torch.nn.Module) -> Any:
        kind, options = self.optimizer
        return kind(model.parameters(), **options)

    def loss(self, model: Callable[..., Any]) -> torch.Tensor:
        return model(self.tokens.to(DEVICE), labels=self.tokens.to(DEVICE)).loss

    def tick(self) -> None:
        synchronize()
        self.ticks.append(time.perf_counter())
        if len(self.ticks) == self.steps - PROFILED_STEPS:
            self.profile.enable()
        elif len(self.ticks) == self.steps:
            self.profile.disable()

    def seconds(self) -> float:
        return statistics.median(b - a for a, b in pairwise(self.ticks[WARM_STEPS - 1 : -PROFILED_STEPS]))

    def glue_seconds(self) -> float:
        total = 0.0
        for function, (_, _, own, whole, callers) in pstats.Stats(self.profile).stats.items():
            file, _, name = function
            if _is_glue(file) or (file.endswith("trainer_callback.py") and name.startswith(("on_", "call_event"))):
                total += own  # Trainer's dispatch to all its callbacks is counted too
            elif file.startswith(str(PACKAGE)) and name in (
                "train",
                "prepare_step",
                "_before_root",
                "_before_any_step",
            ):
                total += whole
            elif file == "~":  # built in
                total += sum(times[2] for (caller, _, _), times in callers.items() if _is_glue(caller))
        return total / PROFILED_STEPS


def _is_glue(file: str) -> bool:
    return file.startswith((str(PACKAGE / "engines"), str(PACKAGE / "hf.py"))) and not file.endswith("fused.py")


def loop(job: Job, wrap: Callable[[Any], Any] = lambda model: model) -> None:
    model = wrap(job.model)
    optimizer = job.make_optimizer(model)
    for _ in range(job.steps):
        for _ in range(MICRO_BATCHES):
            job.loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        job.tick()


def fsdp2(model: Any) -> Any:
    for module in [*model.model.layers, model]:
        fully_shard(module)
    return model


def accelerate_loop(job: Job) -> None:
    accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=MICRO_BATCHES)
    model, optimizer = accelerator.prepare(job.model, job.make_optimizer(job.model))
    for _ in range(job.steps):
        for _ in range(MICRO_BATCHES):
            with accelerator.accumulate(model):
                accelerator.backward(job.loss(model))
                optimizer.step()
                optimizer.zero_grad()
        job.tick()


def trainer(job: Job, stage: int | None = None) -> None:
    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            job.tick()

    config = None
    if stage:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        config = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        config |= {"gradient_clipping": "auto", "zero_optimization": {"stage": stage, "reduce_bucket_size": 5_000_000}}
    PartialState(cpu=DEVICE == "cpu" and not stage, backend=BACKEND)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=len(job.tokens),
            gradient_accumulation_steps=MICRO_BATCHES,
            lr_scheduler_type="constant",
            deepspeed=config,
            accelerator_config={"use_configured_state": True},
            dataloader_pin_memory=False,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        rows = [{"input_ids": row, "labels": row} for row in job.tokens] * MICRO_BATCHES * job.steps
        callbacks = [Clock(), *([sharded_sf.hf.ScheduleFreeCallback()] if job.ours else [])]
        made = Trainer(job.model, args, train_dataset=rows, optimizer_cls_and_kwargs=job.optimizer, callbacks=callbacks)
        made.remove_callback(PrinterCallback)
        made.train()


ROUTES: dict[str, Callable[[Job], None]] = {
    "plain loop": loop,
    "FSDP2": partial(loop, wrap=fsdp2),
    "FSDP1": partial(
        loop, wrap=partial(FullyShardedDataParallel, device_id=torch.device(DEVICE), use_orig_params=True)
    ),
    "Accelerate, DDP": accelerate_loop,
    "Trainer, DDP": trainer,
    "Trainer, ZeRO-2": partial(trainer, stage=2),
    "Trainer, ZeRO-3": partial(trainer, stage=3),
}


def measure(route: str, optimizer: Optimizer, width: int, timed_steps: int) -> Job:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    ROUTES[route](job := Job(optimizer, width, timed_steps))
    return job


def run(width: int = 2048 if DEVICE == "cuda" else 256, timed_steps: int = 12) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    for route in ROUTES:
        adamw, job = measure(route, ADAMW, width, timed_steps).seconds(), measure(route, OURS, width, timed_steps)
        ours, glue = job.seconds(), job.glue_seconds()
        times = f"{adamw * 1e3:.0f}", f"{ours * 1e3:.0f}"
        rows.append([route, *times, f"{ours / adamw:.2f}", f"{glue * 1e6:.0f}", f"{glue / ours:.3%}"])
    dist.destroy_process_group()
    header = ["Route", "Fused AdamW, ms", "RefinedSFAdamW, ms", "Ratio", "Glue, µs", "Glue's share"]
    print_table(f"A step of {MICRO_BATCHES} micro-batches through a 4-layer Llama of width {width}", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--width", type=int)
    parser.add_argument("--timed-steps", type=int)
    run(**vars(parser.parse_args()))
