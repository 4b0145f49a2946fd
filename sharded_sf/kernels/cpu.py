"""The CPU backend: a program as explicit vector instructions, compiled and cached by numba."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from sharded_sf.kernels.table import ADDRESSES, FIRST_BLOCK, NUMEL, POSITION, SCALARS, AddressTable
from sharded_sf.kernels.trace import Node, Program

BLOCK = 1 << 18  # elements that a thread takes at a time
_WORTH_A_THREAD = 1 << 16  # elements
_LANES = 32  # LLVM splits this into the widest registers that the processor has
_CACHE_LINE = 64  # bytes

# An x86 from before 2012, or an emulator's default one, has no fp16 conversions, and numba would crash on them.
USABLE = "-f16c" not in get_host_cpu_features()

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_TYPES = {
    "float16": ir.HalfType(),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "int16": ir.IntType(16),
    "int32": _I32,
}
_INTEGER_OPS = {"and": "and_", "or": "or_", "shr": "ashr"}
_programs: dict[str, Program] = {}


def launch(
    table: AddressTable,
    words: np.ndarray,
    factors: torch.Tensor,
    partial: torch.Tensor,
    gate: torch.Tensor | None = None,
) -> None:
    if gate is not None and not gate:
        return
    kernel = _compile(table.program.name, table.program)
    arguments = (
        words,
        table.row_of_block.numpy(),
        np.zeros(1, np.int64),
        factors.data_ptr(),
        partial.data_ptr(),
    )
    threads = min(torch.get_num_threads(), table.numel // _WORTH_A_THREAD, table.blocks)
    helpers = [_pool(os.getpid(), torch.get_num_threads()).submit(kernel, *arguments) for _ in range(threads - 1)]
    try:
        kernel(*arguments)
    finally:
        for helper in helpers:
            helper.result()


@cache
def _pool(pid: int, threads: int) -> ThreadPoolExecutor:
    """Return this process's pool of threads.

    One for each process, because a fork keeps no threads. numba's own pool would abort in one.
    """
    return ThreadPoolExecutor(threads - 1, "sharded_sf")


@cache
def _compile(name: str, program: Program) -> Callable[..., None]:
    _programs[name] = program
    width = ADDRESSES + len(program.operands)

    def kernel(words: Any, row_of_block: Any, next_block: Any, factors: int, partial: int) -> None:
        block = _take(next_block)
        while block < len(row_of_block):
            row = row_of_block[block]
            start = (block - words[row * width + FIRST_BLOCK]) * BLOCK
            stop = min(start + BLOCK, words[row * width + NUMEL])
            _sweep(name, words.ctypes.data, np.int64(row), block, start, stop, factors, partial)
            block = _take(next_block)  # on x86, this also waits for the stores that went past the cache

    # Cache files are named after the function. Ranks that compile at once must not share them between programs.
    kernel.__qualname__ = name
    signature = "void(int64[::1], int32[::1], int64[::1], int64, int64)"
    try:
        return numba.njit(signature, nogil=True, cache=True)(kernel)
    except (RuntimeError, OSError):  # no folder is writable
        return numba.njit(signature, nogil=True)(kernel)


@intrinsic
def _take(typing: Any, counter: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, _I64(1), "monotonic")

    return numba.int64(counter), generate


@intrinsic(prefer_literal=True)
def _sweep(
    typing: Any,
    name: Any,
    words: Any,
    row: Any,
    block: Any,
    start: Any,
    stop: Any,
    factors: Any,
    partial: Any,
) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        _, words, row, block, start, stop, factors, partial = arguments
        program = _programs[name.literal_value]
        split = builder.sub(stop, builder.srem(builder.sub(stop, start), _I64(_LANES)))
        loop = _Loop(builder, program, _LANES, words, row, factors)
        streamed_until = builder.select(loop.may_stream(start, stop), split, start)
        if program.written - program.read:
            loop.emit(start, streamed_until, streaming=True)
        body = loop.emit(streamed_until, split)
        tail = _Loop(builder, program, 1, words, row, factors).emit(split, stop)
        if program.has_total:
            builder.store(builder.fadd(body, tail), _address(builder, partial, block, program.real))

    return numba.void(name, words, row, block, start, stop, factors, partial), generate


def _address(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, dtype: str) -> ir.Value:
    kind = _I64 if dtype == "int64" else _TYPES[dtype]
    return builder.gep(builder.inttoptr(base, kind.as_pointer()), [index])


class _Loop:
    """Emits a loop that runs a program on `lanes` elements at a time."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        lanes: int,
        words: ir.Value,
        row: ir.Value,
        factors: ir.Value,
    ) -> None:
        self.builder, self.program, self.lanes = builder, program, lanes
        first_word = builder.mul(row, _I64(ADDRESSES + len(program.operands)))
        self.words = [
            builder.load(_address(builder, words, builder.add(first_word, _I64(column)), "int64"))
            for column in range(ADDRESSES + len(program.operands))
        ]
        self.total = cgutils.alloca_once(builder, self._type(program.real))
        builder.store(self._type(program.real)(None), self.total)
        # Loaded ahead of the loop: LLVM cannot know that its stores leave these alone.
        self.uniform = {}
        for node in program.nodes:
            if node.op == "scalar":
                word = _address(builder, words, builder.add(self.words[SCALARS], _I64(node.detail)), "int64")
                self.uniform[node] = builder.load(builder.bitcast(word, _TYPES[node.dtype].as_pointer()))
            elif node.op == "factor":
                self.uniform[node] = builder.load(_address(builder, factors, row, node.dtype))

    def may_stream(self, start: ir.Value, stop: ir.Value) -> ir.Value:
        """Tell whether to write past the cache, which saves reading what is only overwritten.

        It needs whole cache lines.
        """
        builder, only_written = self.builder, self.program.written - self.program.read
        allowed = builder.icmp_signed("==", builder.sub(stop, start), _I64(BLOCK if only_written else -1))
        for column, (name, _) in enumerate(self.program.operands):
            if name in only_written:
                misalignment = builder.and_(self.words[ADDRESSES + column], _I64(_CACHE_LINE - 1))
                allowed = builder.and_(allowed, builder.icmp_signed("==", misalignment, _I64(0)))
        return allowed

    def emit(self, start: ir.Value, stop: ir.Value, *, streaming: bool = False) -> ir.Value:
        """Return the loop from `start` to `stop`. Returns the total so far."""
        builder, self.streaming = self.builder, streaming
        with cgutils.for_range_slice(builder, start, stop, _I64(self.lanes), _I64) as (index, _):
            values: list[ir.Value] = []
            for node in self.program.nodes:
                values.append(self._node(node, index, *[values[i] for i in node.inputs]))
        lanes, total = builder.load(self.total), _TYPES[self.program.real](0)
        for lane in range(self.lanes):
            total = builder.fadd(total, builder.extract_element(lanes, _I32(lane)))
        return total

    def _node(self, node: Node, index: ir.Value, *inputs: ir.Value) -> ir.Value:
        builder = self.builder
        integers = bool(inputs) and isinstance(inputs[0].type.element, ir.IntType)
        match node.op:
            case "load":
                return builder.load(self._operand(node, index), align=1)
            case "store":
                store = builder.store(inputs[0], self._operand(node, index), align=1)
                if self.streaming and self.program.operands[node.detail][0] not in self.program.read:
                    store.align = _CACHE_LINE
                    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
                return store
            case "scalar" | "factor":
                return self._splat(self.uniform[node])
            case "constant":
                return self._splat(_TYPES[node.dtype](node.detail))
            case "position":
                first = builder.trunc(builder.add(self.words[POSITION], index), _I32)
                return builder.add(self._splat(first), self._type("int32")(list(range(self.lanes))))
            case "total":
                return builder.store(builder.fadd(builder.load(self.total), inputs[0]), self.total)
            case "choose":
                return builder.select(*inputs)
            case "view":
                return builder.bitcast(inputs[0], self._type(node.dtype))
            case "cast":
                wider = int(node.dtype[-2:]) > int(self.program.nodes[node.inputs[0]].dtype[-2:])
                casts = (builder.trunc, builder.sext) if integers else (builder.fptrunc, builder.fpext)
                return casts[wider](inputs[0], self._type(node.dtype))
            case "sqrt" | "abs":
                kind, stem = inputs[0].type, node.op.replace("abs", "fabs")
                name = f"llvm.{stem}.v{self.lanes}f{node.dtype[-2:]}"
                function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
                return builder.call(function, inputs)
            case "lt" | "eq" | "ne":
                floats = builder.fcmp_unordered if node.op == "ne" else builder.fcmp_ordered
                compare = builder.icmp_signed if integers else floats
                return compare({"lt": "<", "eq": "==", "ne": "!="}[node.op], *inputs)
            case _:
                return getattr(builder, _INTEGER_OPS.get(node.op, node.op) if integers else f"f{node.op}")(*inputs)

    def _operand(self, node: Node, index: ir.Value) -> ir.Value:
        element = _address(self.builder, self.words[ADDRESSES + node.detail], index, node.dtype)
        return self.builder.bitcast(element, self._type(node.dtype).as_pointer())

    def _splat(self, scalar: ir.Value) -> ir.Value:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _I32(0))
        return self.builder.shuffle_vector(first, empty, self._type("int32")(None))

    def _type(self, dtype: str) -> ir.VectorType:
        return ir.VectorType(_TYPES[dtype], self.lanes)
