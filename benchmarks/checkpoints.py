"""Checkpoints beside their peers: `python -m benchmarks.checkpoints [--gigabytes 2.1] [--folder DIR]`.

Every operation starts from a cold page cache and ends synced to disk. Commands are timed as processes,
start-up included. It needs Linux, and five times the checkpoint's size on disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sharded_sf.format.layouts import rank_entries, rank_file_name
from sharded_sf.format.manifest import MANIFEST, Manifest, TensorInfo
from sharded_sf.format.parallel import JOB_BYTES
from sharded_sf.format.writer import write_files
from sharded_sf.pieces import Piece

RANKS = 2
USUAL_TENSORS = 150
TOOL = (sys.executable, "-m", "sharded_sf.cli")
# A process inherits its parent's peak memory, so a small one starts the command and reports on it.
STOPWATCH = """
import os, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
os.sync()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_bytes / 2**20:,.0f} MiB"


def matrix_shape(nbytes: int, tensors: int) -> tuple[int, int]:
    """Of each parameter, such that z, x and v together take `nbytes`."""
    return -(-nbytes // (12 * tensors * 256)), 256


def evict(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def call(*command: object) -> str:
    environment = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"  # for ninja
    root = Path(__file__).parents[1]
    result = subprocess.run(list(map(str, command)), env=environment, cwd=root, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr[-4000:]}")
    return result.stdout


def timed(source: Path, *command: object) -> Cost:
    evict(source)
    seconds, kibibytes = call(sys.executable, "-c", STOPWATCH, *command).split()
    return Cost(float(seconds), int(kibibytes) * 1024)


def converted(source: Path, *command: object) -> Cost:
    """The cost of a command whose last argument, added here, is an output that nothing else needs."""
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        return timed(source, *command, Path(scratch) / "out")


def write_synthetic(folder: Path, nbytes: int, count: int, ranks: int) -> None:
    """Every tensor is split among all the ranks, as under ZeRO-3: the layout with the most pieces."""
    names = ["weight"] if count == 1 else ["z", "x", "v"]  # a lone tensor is to be as large as it can
    shape, slots = matrix_shape(nbytes * 3 // len(names), count), dict.fromkeys(names, "float32")
    tensors = {f"layers.{n}.weight": TensorInfo("trainable", shape, "float32", slots, group=0) for n in range(count)}
    manifest = Manifest(optimizer="RefinedSFAdamW", storage="full", groups=[{}], tensors=tensors, ranks=ranks)
    values, width = np.random.default_rng(0).random(JOB_BYTES // 4, np.float32), -(-shape[0] * shape[1] // ranks)
    folder.mkdir()
    for rank in range(ranks):
        pieces = ((Piece.whole(name, shape).part(rank * width, (rank + 1) * width), slots) for name in tensors)
        plan = {rank_file_name(manifest.save_id, rank): rank_entries(pieces)}
        manifest.files |= write_files(folder, plan, lambda _, piece: values[: piece.numel], manifest)
    (folder / MANIFEST).write_bytes(manifest.encode())


def beside_peers(folder: Path, nbytes: int) -> Iterator[tuple[object, ...]]:
    call(sys.executable, "-m", "benchmarks.checkpoint_ranks", folder, nbytes)
    live = {name: Cost(*cost) for name, cost in json.loads((folder / "costs.json").read_text()).items()}
    sharded, whole, zero, dcp = (folder / name for name in ("sharded", "whole", "ZeRO-2", "FSDP2"))
    python = (sys.executable, "-m")
    peers = {
        "synced `cp`": converted(sharded, "cp", "-r", "--reflink=never", sharded),
        "`ds_to_universal`": converted(
            zero, *python, "deepspeed.checkpoint.ds_to_universal", "--input_folder", zero / "step", "--output_folder"
        ),
        "`dcp_to_torch_save`": converted(
            dcp, *python, "torch.distributed.checkpoint.format_utils", "dcp_to_torch", dcp
        ),
    }

    def row(operation: str, ours: Cost, peer: str, theirs: Cost) -> tuple[object, ...]:
        return operation, ours, peer, theirs, f"{theirs.seconds / ours.seconds:.2f}×"

    conversions = {"`consolidate`": timed(sharded, *TOOL, "consolidate", sharded, whole)}
    conversions["`shard`"] = converted(whole, *TOOL, "shard", "--ranks", 8, whole)
    shutil.rmtree(whole)
    for operation, ours in conversions.items():
        yield from (row(operation, ours, peer, theirs) for peer, theirs in peers.items())
    zero_to_fp32 = converted(zero, sys.executable, zero / "zero_to_fp32.py", zero)
    yield row("`export`", converted(sharded, *TOOL, "export", sharded), "`zero_to_fp32.py`", zero_to_fp32)
    for engine in ("ZeRO-2", "ZeRO-3", "FSDP2"):
        for verb in ("save", "load"):
            peer = f"`dcp.{verb}`" if engine == "FSDP2" else f"`engine.{verb}_checkpoint`"
            ours, theirs = live[f"{engine} our {verb}"], live[f"{engine} their {verb}"]
            yield row(f"`{verb}_checkpoint`, {engine}", ours, peer, theirs)
    alone = {
        "`save_checkpoint(blocking=False)`, ZeRO-3, until it returns": live["background"],
        "`import`, ZeRO-2": converted(zero, *TOOL, "import", zero),
        "`import`, DCP": converted(dcp, *TOOL, "import", dcp),
        "`verify`": timed(sharded, *TOOL, "verify", sharded),
    }
    yield from ((operation, ours, *[""] * 3) for operation, ours in alone.items())
    for name, *arguments in (("inspect", sharded), ("--help",)):
        ours = timed(sharded, *TOOL, name, *arguments)
        yield f"`{name}`", ours, "", "", ""
    for path in (sharded, zero, dcp):
        shutil.rmtree(path)


def scaling(folder: Path, nbytes: int) -> Iterator[tuple[object, ...]]:
    source = folder / "synthetic"
    for size, count, ranks in [
        (nbytes // 20, USUAL_TENSORS, RANKS),
        (nbytes // 2, 10 * USUAL_TENSORS, RANKS),
        (nbytes // 32, USUAL_TENSORS // 3, 128),
        (nbytes // 4, USUAL_TENSORS // 3, 1024),
        (nbytes * 3 // 5, 1, RANKS),  # over 1 GiB at the default size
    ]:
        write_synthetic(source, size, count, ranks)
        yield (
            f"{size / 1e6:,.0f} MB",
            f"{count:,}",
            f"{ranks:,}",
            converted(source, *TOOL, "consolidate", source),
            converted(source, *TOOL, "shard", "--ranks", 1024, source),
            timed(source, *TOOL, "inspect", source),
        )
        shutil.rmtree(source)


def table(header: str, rows: Iterator[tuple[object, ...]]) -> str:
    titles = header.split(",")
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (titles, ["---"] * len(titles), *rows))


def run(gigabytes: float = 2.1, folder: str | None = None) -> str:
    """Markdown tables. `folder` is on the disk to measure; the default is the temporary one."""
    nbytes = int(gigabytes * 1e9)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root = Path(scratch).resolve()
        return "\n\n".join([
            f"A checkpoint of {gigabytes:g} GB from {RANKS} CPU ranks, in {USUAL_TENSORS} fp32 tensors. Memory is a "
            "command's peak (of its largest process), or how far a rank's rose during a save or a load.",
            table("Operation,Ours,Peer,Peer's cost,Speed-up", beside_peers(root, nbytes)),
            "Scaling, with every tensor split among all the rank files:",
            table("Size,Tensors,Rank files,`consolidate`,`shard --ranks 1024`,`inspect`", scaling(root, nbytes)),
        ])  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.1, help="the size of the checkpoint")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    print(run(**vars(parser.parse_args())))
