"""The trainer: its loader, its step beside a bare loop, and how long a checkpoint holds it up."""

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import sharded_sf
from benchmarks.common import DEVICE, once, print_table
from sharded_sf.pretrain import loss
from sharded_sf.pretrain.config import TrainConfig, parse_config
from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.data.sources import load_tokenizer, open_sources
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import Interrupted
from sharded_sf.pretrain.loop import Observer, train
from sharded_sf.pretrain.loss import summed_cross_entropy
from sharded_sf.pretrain.masking import packed_positions
from sharded_sf.pretrain.model import apply_options, build_model
from sharded_sf.pretrain.optimizers import build_optimizer
from sharded_sf.pretrain.report import read_metrics
from sharded_sf.pretrain.run import TrainingRun

Rows = Iterator[tuple[str, str]]
WARM_UP_STEPS = 5
LLAMA_124M = Path(__file__).parents[1] / "configs/train/llama-124m.yaml"


def configure(folder: Path, name: str, steps: int, *flags: str) -> TrainConfig:
    quiet = [f"--validate_every={steps}", f"--save_every={steps}", "--sample_tokens=0", "--data.tokenizer=bytes"]
    data = [f"--data.path={folder / '*.bin'}", "--data.validation_split=null", "--data.validation_tokens=1024"]
    return parse_config([*flags, *quiet, *data, f"--steps={steps}", f"--output_dir={folder / name}"])


def median_of(config: TrainConfig, metric: str) -> float:
    return statistics.median(record[metric] for record in read_metrics(config.output_dir)[WARM_UP_STEPS:])


def loader(folder: Path, tokens: int) -> Rows:
    def rate(context: int, batch_tokens: int, *flags: str, path: str = "*.bin") -> str:
        config = configure(folder, "loader", 1, f"--context={context}", f"--batch_tokens={batch_tokens}", *flags)
        config.data.path = str(folder / path)
        data = Mixture(config, open_sources(config, load_tokenizer(config.data)))
        count, start = max(2, tokens // 4 // batch_tokens), time.process_time()
        with closing(data.batches()) as batches:
            read = sum(batch.size for batch in islice(batches, count))
        return f"{read / (time.process_time() - start) / 1e6:.0f}M tokens a CPU second"

    for context, batch_tokens in (512, 1 << 19), (4096, 1 << 22), (64, 3072):
        yield f"Loader: context {context}, {batch_tokens:,} tokens a step", rate(context, batch_tokens)
    np.fromfile(folder / "0.bin", np.uint16).astype(np.int64).tofile(folder / "flat.npy")
    (folder / "book.txt").write_text("ROMEO:\nIs the day so young?\n\n" * (tokens // 256))
    label, real = "Loader: context 512, 524,288 tokens a step", (512, 1 << 19)
    yield f"{label}, then twice that", rate(*real, f"--batch_schedule=[[2, {1 << 20}]]")
    yield f"{label}, documents masked", rate(*real, "--mask_documents=true")
    yield f"{label}, int64 with no header", rate(*real, path="flat.npy")
    yield f"{label}, one text file as bytes", rate(*real, path="book.txt")


def loss_memory(folder: Path) -> Rows:
    """The peak of two steps of a small model with GPT-2's vocabulary, each way in a process of its own."""
    settings = {"vocab_size": 50304, "hidden_size": 128, "num_hidden_layers": 2}
    options = [
        f"--model.config={json.dumps(settings)}",
        "--context=512",
        "--batch_tokens=8192",
        "--micro_batch_size=16",
    ]
    for label, chunk_logits in ("in chunks", loss.CHUNK_LOGITS[DEVICE]), ("whole", 1 << 40):
        config = parse_config([*options, "--steps=2", "--sample_tokens=0", f"--output_dir={folder / label}"])
        config.data.validation_tokens = 512
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_train_with_chunks_of, chunk_logits, config).result()
        last = read_metrics(config.output_dir)[-1]
        figures = f"{last['peak_memory_gib']:.2f} GiB, {last['tokens_per_second']:,.0f} tokens a second"
        yield f"8,192 rows of 50,304 logits, {label}", figures


def _train_with_chunks_of(logits: int, config: TrainConfig) -> None:
    loss.CHUNK_LOGITS[DEVICE] = logits
    train(config)


def stream_on_rank_0() -> Rows:
    """Text that is tokenized as it is read. The tokenizer's own threads hold no GIL, so they do not count."""
    texts = [path.read_text(errors="replace") for path in sorted(Path(os.__file__).parent.glob("*.py"))]
    documents = [text[start : start + 4000] for text in texts for start in range(0, len(text), 4000)]
    tokenizer, start = Tokenizer("openai-community/gpt2"), time.thread_time()
    tokens = len(tokenizer.pack(documents))
    yield "A stream: tokens for each second of rank 0's Python thread", f"{tokens / (time.thread_time() - start):,.0f}"


class BareLoop(Observer):
    """After each of the trainer's steps, takes one with the same model and optimizer on a synthetic batch."""

    def on_start(self, run: TrainingRun, step: int) -> None:
        config = run.config
        self.model = build_model(config.model, run.description).to(DEVICE)
        apply_options(self.model, config.model)
        self.optimizer = build_optimizer(self.model.named_parameters(), config)
        self.loss = torch.compile(summed_cross_entropy, dynamic=False, disable=not config.model.compile)
        # As in the trainer's files, one token in 257 ends a document.
        self.tokens = torch.randint(257, (max(config.batch_sizes) // config.context, config.context + 1), device=DEVICE)

    def on_step(self, run: TrainingRun, metrics: dict[str, Any]) -> None:
        size = run.config.batch_tokens_at(metrics["batch"])
        metrics["over_bare"] = size / metrics["tokens_per_second"] / once(lambda: self._step(run, size))

    def _step(self, run: TrainingRun, size: int) -> None:
        for rows in self.tokens[: size // run.config.context].split(run.parallel.micro_batch_size):
            positions = packed_positions(rows[:, :-1], 256) if run.config.mask_documents else None
            with torch.autocast(DEVICE, torch.bfloat16, enabled=run.parallel.in_bf16):
                logits = self.model(rows[:, :-1], position_ids=positions, use_cache=False).logits
            (self.loss(logits.flatten(0, 1), rows[:, 1:].flatten()) / size).backward()
        if run.config.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), run.config.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()


def steps(label: str, config: TrainConfig, **environment: str) -> Rows:
    with mock.patch.dict(os.environ, environment):
        train(config, BareLoop())
    yield f"{label}: step time over a bare loop's", f"{median_of(config, 'over_bare'):.3f}×"
    yield f"{label}: tokens a second", f"{median_of(config, 'tokens_per_second'):,.0f}"
    yield f"{label}: peak memory, the bare loop's model included", f"{median_of(config, 'peak_memory_gib'):.2f} GiB"


class BesideBareLoop(BareLoop):
    """Also records the bare step's own time, and stops a run that has no budget."""

    def __init__(self, step_count: int) -> None:
        self.step_count = step_count

    def on_step(self, run: TrainingRun, metrics: dict[str, Any]) -> None:
        metrics["bare_seconds"] = once(lambda: self._step(run, run.config.batch_tokens))
        if run.config.is_endless and metrics["step"] == self.step_count - 1:
            signal.raise_signal(signal.SIGUSR1)


def long_run_options(folder: Path, step_count: int) -> Rows:
    """A median would hide the steps that save, so the trainer's mean step is set against the bare loop's median.

    The first row has no option on, and shows how much of each figure is the machine's noise.
    """
    plain, every = configure(folder, "plain", step_count), max(1, step_count // 3)
    cases = {
        "no option": {},
        "a budget in tokens": {"steps": None, "tokens": step_count * plain.batch_tokens},
        "no budget": {"steps": None},
        "save_every_minutes 0.2": {"save_every_minutes": 0.2},
        f"export_every {every}, in bf16": {"export_every": every, "export_dtype": "bfloat16"},
    }
    for label, options in cases.items():
        config = replace(plain, output_dir=str(folder / label), **options)
        with suppress(Interrupted):
            train(config, BesideBareLoop(step_count))
        records = read_metrics(config.output_dir)[WARM_UP_STEPS:]
        seconds = statistics.mean(config.batch_tokens / record["tokens_per_second"] for record in records)
        yield (
            f"Demo model, {label}: mean step over a bare loop's",
            f"{seconds / median_of(config, 'bare_seconds'):.3f}×",
        )


class Saves(Observer):
    def on_step(self, run: TrainingRun, metrics: dict[str, Any]) -> None:
        path, start = Path(run.config.output_dir, "timed"), time.perf_counter()
        pending = sharded_sf.save_checkpoint(path, run.parallel.model, run.parallel.optimizer, blocking=False)
        metrics["stall"] = time.perf_counter() - start
        pending.wait()
        metrics["write"] = time.perf_counter() - start
        metrics["bytes"] = sum(file.stat().st_size for file in path.iterdir())


def checkpoint_stall(folder: Path, width: int) -> Rows:
    sizes = f"--model.config={{hidden_size: {width}, intermediate_size: {4 * width}}}"
    config = configure(folder, "saves", WARM_UP_STEPS + 3, sizes, "--batch_tokens=64")
    train(config, Saves())
    label = f"Checkpoint of {median_of(config, 'bytes') / 1e6:.0f} MB"
    yield f"{label}: training waits", f"{median_of(config, 'stall'):.3f} s"
    yield f"{label}: whole on disk after", f"{median_of(config, 'write'):.3f} s"


def utilisation(folder: Path) -> Rows:
    """The 124M config on one GPU: with autocast, and with FSDP2, which computes with bf16 weights."""
    bf16 = {"ACCELERATE_MIXED_PRECISION": "bf16"}
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    yield from steps("124M, autocast", configure(folder, "bare", 15, f"--config={LLAMA_124M}"), **bf16)
    masked = configure(folder, "masked", 15, f"--config={LLAMA_124M}", "--mask_documents=true")
    yield from steps("124M, autocast, documents masked", masked, **bf16)
    for label, environment in ("autocast", bf16), ("FSDP2", {**bf16, **alone, "ACCELERATE_USE_FSDP": "true"}):
        config = configure(folder, label, 20, f"--config={LLAMA_124M}")
        with mock.patch.dict(os.environ, environment):
            train(config)
        known = read_metrics(config.output_dir)[0]["mfu"] is not None
        yield f"124M, {label}: model FLOPs utilisation", f"{median_of(config, 'mfu'):.1%}" if known else "unknown peak"


def run(tokens: int = 1 << 28, step_count: int = 100, width: int = 1024) -> None:
    """`tokens` are written to 8 files, and the loader reads a quarter of them from the page cache."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, generator = Path(scratch), np.random.default_rng(0)
        for number in range(8):
            generator.integers(257, size=tokens // 8, dtype=np.uint16).tofile(folder / f"{number}.bin")
        # The small run comes first, because a process's peak memory never falls.
        rows = list(steps("Demo model, one process", configure(folder, "demo", step_count)))
        rows += long_run_options(folder, 3 * step_count)
        growing = f"--batch_schedule=[[{step_count // 3}, 6144], [{2 * step_count // 3}, 9216]]"
        for label, flag in ("a growing batch", growing), ("documents masked", "--mask_documents=true"):
            rows += steps(f"Demo model, {label}", configure(folder, label, step_count, flag))
        rows += [*loader(folder, tokens), *stream_on_rank_0(), *loss_memory(folder), *checkpoint_stall(folder, width)]
        rows += utilisation(folder) if DEVICE == "cuda" else [("124M: model FLOPs utilisation", "needs a GPU")]
    print_table("Pretraining", ["Case", "Result"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="check that it runs; the figures mean little")
    run(1 << 25, 12, 128) if parser.parse_args().small else run()
