"""The GPU backend: a program as the source of a Triton kernel."""

import linecache
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from sharded_sf.kernels.table import ADDRESSES, FIRST_BLOCK, NUMEL, POSITION, SCALARS, AddressTable, upload
from sharded_sf.kernels.trace import Node, Program

BLOCK = 2048  # with eight warps, a thread moves 16 bytes of a 16-bit operand at once
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # a fused multiply-add would look like an edit

_KERNEL = """\
def {name}(words, row_of_block, factors, partial):
    block = tl.program_id(0)
    index = tl.load(row_of_block + block)
    row = words + index * {width}
    start = (block - tl.load(row + {FIRST_BLOCK})) * {BLOCK}
    left = tl.maximum(tl.minimum(tl.load(row + {NUMEL}) - start, {BLOCK}), 0).to(tl.int32)
    scalars = words + tl.load(row + {SCALARS})
    lane = tl.arange(0, {BLOCK})
    {addresses}
    if (left == {BLOCK}) & ((({all_addresses}) & 15) == 0):
        {whole_block}
    else:
        inside = lane < left
        {any_block}
"""
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "eq": "==", "ne": "!="}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


def launch(
    table: AddressTable,
    words: np.ndarray,
    factors: torch.Tensor,
    partial: torch.Tensor,
    gate: torch.Tensor | None = None,
) -> None:
    kernel = build(table.program.name, table.program)
    # Triton's interpreter, which checks this backend where there is no GPU, works on CPU tensors.
    with torch.cuda.device(table.device) if table.device.type == "cuda" else nullcontext():
        uploaded = upload(words, table.device)
        if gate is not None:  # a closed gate leaves every row with no elements
            uploaded[NUMEL : table.rows.size : table.width] *= gate.to(table.device)
        kernel[(table.blocks,)](uploaded, table.row_of_block, factors, partial, **OPTIONS)


@cache
def build(name: str, program: Program) -> Any:
    _ensure_cache_folder()
    columns = range(len(program.operands))
    source = _KERNEL.format(
        name=name,
        width=ADDRESSES + len(columns),
        addresses="\n    ".join(
            f"address{i} = tl.load(row + {ADDRESSES + i}) + start * {np.dtype(dtype).itemsize}"
            for i, (_, dtype) in enumerate(program.operands)
        ),
        all_addresses=" | ".join(f"address{i}" for i in columns),
        whole_block="\n        ".join(_statements(program, whole=True)),
        any_block="\n        ".join(_statements(program, whole=False)),
        BLOCK=BLOCK,
        FIRST_BLOCK=FIRST_BLOCK,
        NUMEL=NUMEL,
        SCALARS=SCALARS,
    )
    filename = f"<sharded_sf {name}>"
    linecache.cache[filename] = (
        len(source),
        None,
        source.splitlines(True),
        filename,
    )  # Triton reads it there
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])


@cache
def _ensure_cache_folder() -> None:
    """Give Triton a cache folder that it can write to.

    Triton cannot compile without one, and a container's home is often read-only.
    """
    try:
        Path(triton.knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        triton.knobs.cache.dir = tempfile.mkdtemp(prefix="triton-")


def _statements(program: Program, *, whole: bool) -> list[str]:
    """Return the program for a whole, aligned block, which Triton vectorises, or for any other."""
    prefix = "whole" if whole else "any"  # a name that both branches set would have to leave the `if`
    lines = []
    for i, (_, dtype) in enumerate(program.operands):
        # Masking the address gives the hint a value of its own, so that it cannot reach the other branch.
        address = f"(address{i} & -16)" if whole else f"address{i}"
        pointer = f"{address}.to(tl.pointer_type(tl.{dtype}))"
        lines.append(f"{prefix}_at{i} = {f'tl.multiple_of({pointer}, 16)' if whole else pointer} + lane")
    for i, node in enumerate(program.nodes):
        expression = _expression(node, [f"{prefix}{j}" for j in node.inputs], f"{prefix}_at", whole)
        lines.append(expression if node.op in ("store", "total") else f"{prefix}{i} = {expression}")
    return lines


def _expression(node: Node, inputs: list[str], pointers: str, whole: bool) -> str:
    mask = "" if whole else ", mask=inside"
    match node.op, node.dtype:
        case "load", _:
            return f"tl.load({pointers}{node.detail}{mask})"
        case "store", _:
            return f"tl.store({pointers}{node.detail}, {inputs[0]}{mask})"
        case "scalar", dtype:
            return f"tl.load((scalars + {node.detail}).to(tl.pointer_type(tl.{dtype})))"
        case "factor", _:
            return "tl.load(factors + index)"
        case "constant", dtype:
            return f"tl.full((), {node.detail!r}, tl.{dtype})"
        case "position", _:
            return f"(tl.load(row + {POSITION}) + start).to(tl.int32) + lane"
        case "total", _:
            terms = inputs[0] if whole else f"tl.where(inside, {inputs[0]}, 0.0)"
            return f"tl.store(partial + block, tl.sum({terms}))"
        case "choose", _:
            return f"tl.where({', '.join(inputs)})"
        case "cast" | "view", dtype:
            return f"{inputs[0]}.to(tl.{dtype}, bitcast={node.op == 'view'})"
        case "sqrt" | "div", "float32":  # Triton's plain ones are approximate
            return f"tl.{node.op}_rn({', '.join(inputs)})"
        case "sqrt" | "abs", _:
            return f"tl.{node.op}({inputs[0]})"
        case _:
            return f" {_SYMBOLS[node.op]} ".join(inputs)
