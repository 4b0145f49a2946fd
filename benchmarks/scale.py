"""What one rank does in a start, a save and a load, as the job grows: `python -m benchmarks.scale`.

The rank is real: it runs FSDP2, HSDP or DDP's layout on torch's fake process group. The other ranks are not. Their
files are written beforehand, and in each exchange they are taken to agree with this rank.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import fake_pg

import sharded_sf
from benchmarks.common import print_table
from sharded_sf.checkpoint import commit, shares
from sharded_sf.engines.base import Shard, Span
from sharded_sf.format import reader
from sharded_sf.format.layouts import rank_entries, rank_file_name, save_prefix
from sharded_sf.format.manifest import MANIFEST, Manifest, TensorInfo
from sharded_sf.format.writer import write_files
from sharded_sf.pieces import Piece
from sharded_sf.ranks import Ranks

# A 7B Llama's numbers of rows, which decide how FSDP2 cuts it, with few columns.
SHAPES = {"embed": (50304, 16), "key": (1024, 16), "up": (11008, 16), "down": (4096, 1024), "norm": (4096,)}
SHARDS = {"FSDP2": lambda ranks: ranks, "HSDP": lambda ranks: 8, "DDP": lambda ranks: 1}


@dataclass
class Work:
    seconds: float = 0
    exchanges: int = 0
    headers: int = 0
    bytes_read: int = 0


def numbered(piece: Piece) -> np.ndarray:
    """Each element's value is its index, so that a load can be checked."""
    return np.arange(*piece.span, dtype=np.float32)


def write_checkpoint(folder: Path, engine: str, ranks: int) -> None:
    """Write what a job's ranks would, by the rules of a real save."""
    slots, counters = dict.fromkeys("zxv", "float32"), {"step": 1, "warmup_step": 1, "weight_sum": 1.0, "beta1": 0.0}
    tensors = {
        name: TensorInfo("trainable", shape, "float32", slots, [], 0, counters) for name, shape in SHAPES.items()
    }
    manifest = Manifest(optimizer="RefinedSFAdamW", storage="full", groups=[{}], tensors=tensors, ranks=ranks)
    runs = [_holdings(rank, ranks, SHARDS[engine](ranks)) for rank in range(ranks)]
    names = [rank_file_name(manifest.save_id, rank) for rank in range(ranks)]
    plan = {name: rank_entries(shares.share_of(run, manifest)) for name, run in zip(names, runs, strict=True)}
    folder.mkdir()
    with mock.patch("os.fsync"):
        files = write_files(folder, plan, lambda _, piece: numbered(piece), manifest)
    replicas = map(shares.writing_replica, runs)
    receipts = [
        commit.WriteReceipt({name: files[name]}, 0, replica) for name, replica in zip(names, replicas, strict=True)
    ]
    manifest.files = commit.files_in_order(receipts)
    (folder / MANIFEST).write_bytes(manifest.encode())


def _holdings(rank: int, ranks: int, shards: int) -> Any:
    held, stand_in = {}, torch.empty(0)
    for name, shape in SHAPES.items():
        share = -(-shape[0] // shards) * int(np.prod(shape[1:]))
        span = Span(0, Piece.whole(name, shape).part(rank % shards * share, (rank % shards + 1) * share), torch.float32)
        held[name] = [(Shard(stand_in, (span,), replica=rank // shards, replicas=ranks // shards), span)]
    return SimpleNamespace(held=held, shards=[pairs[0][0] for pairs in held.values()])


@contextmanager
def as_rank(rank: int, ranks: int) -> Iterator[None]:
    excepthook = sys.excepthook  # torch puts the rank in front of each line of a traceback
    dist.init_process_group("fake", store=fake_pg.FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


def start(engine: str) -> tuple[Any, Any]:
    ranks, model = dist.get_world_size(), torch.nn.Module()
    for name, shape in SHAPES.items():
        model.register_parameter(name, torch.nn.Parameter(torch.zeros(shape)))
    if engine != "DDP":
        shape = (ranks,) if engine == "FSDP2" else (ranks // 8, 8)
        # DTensor caches by mesh, and would take this one for the mesh of the rank that was simulated before.
        names = tuple(f"dimension {number} of rank {dist.get_rank()}" for number in range(len(shape)))
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    return model, sharded_sf.RefinedSFAdamW(model.parameters())


def measure(operation: Callable[[], object], saving_to: Path | None = None) -> Work:
    work = Work()

    def echo(_: Ranks, value: Any, *__: Any) -> Any:
        work.exchanges += 1
        if saving_to and isinstance(value, tuple) and isinstance(value[0], Manifest):  # rank 0's part of a save
            saving_to.mkdir()
            (saving_to / (save_prefix(value[0].save_id) + MANIFEST)).touch()
        return value

    with (
        mock.patch.object(Ranks, "reduce", echo),
        mock.patch.object(Ranks, "broadcast", echo),
        mock.patch.object(reader, "read_header", wraps=reader.read_header) as headers,
        mock.patch.object(reader, "chunk_checksums", wraps=reader.chunk_checksums) as reads,
    ):
        started = time.perf_counter()
        operation()
        work.seconds = time.perf_counter() - started
    work.headers, work.bytes_read = headers.call_count, sum(call.args[0].nbytes for call in reads.call_args_list)
    return work


def one_ranks_work(checkpoint: Path, engine: str, rank: int, ranks: int) -> tuple[dict[str, Work], Any]:
    """Return the work of each stage, and the model that was loaded."""
    with as_rank(rank, ranks), tempfile.TemporaryDirectory() as scratch:
        model, optimizer = start(engine)
        saved = Path(scratch, "saved")
        work = {
            "attach": measure(lambda: sharded_sf.attach(model, optimizer)),
            "load": measure(lambda: sharded_sf.load_checkpoint(checkpoint, model, optimizer)),
            "save": measure(lambda: sharded_sf.save_checkpoint(saved, model, optimizer), saving_to=saved),
        }
    return work, model


def main() -> None:
    rows = []
    for engine in SHARDS:
        for saving, loading in (64, 64), (1024, 1024), (1024, 1016), (8192, 8192), (8192, 8184):
            with tempfile.TemporaryDirectory() as scratch:
                write_checkpoint(checkpoint := Path(scratch, "checkpoint"), engine, saving)
                samples = [one_ranks_work(checkpoint, engine, loading * n // 8 + 1, loading)[0] for n in range(8)]
            times = [f"{np.median([work[stage].seconds for work in samples]) * 1e3:.0f}" for stage in samples[0]]
            exchanges = "{load.exchanges}, {save.exchanges}".format(**samples[0])
            rows.append([engine, saving, loading, max(work["load"].headers for work in samples), exchanges, *times])
    header = ["Engine", "Saved on", "Ranks", "Most headers read", "Exchanges", "attach, ms", "Load, ms", "Save, ms"]
    print_table("One rank's work, over eight ranks spread through the job", header, rows)


if __name__ == "__main__":
    main()
