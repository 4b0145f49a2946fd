"""Values that record the arithmetic done on them, and the straight-line program that results.

Every operation has one type and is rounded by itself, so the backends give the same bits, as far as torch's
square root allows.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

_SCALAR_FORMATS = {"float32": "f4x", "float64": "d", "int32": "i4x"}  # eight bytes each


class Node(NamedTuple):
    op: str
    dtype: str  # torch's name for it
    inputs: tuple[int, ...] = ()  # earlier nodes
    detail: Any = None  # a constant's value, or the index of an operand or of a scalar


@dataclass(frozen=True)
class Program:
    """What happens to one element. Besides arithmetic, a node is one of:

    load, store  an operand's element
    scalar       a number from the host, such as the learning rate
    factor       a number for each run of elements, from a tensor on the device
    position     the element's index in its parameter
    total        a value to sum over each run
    """

    operands: tuple[tuple[str, str], ...]  # name and type in memory
    scalars: tuple[tuple[str, str], ...]
    nodes: tuple[Node, ...]
    real: str  # the type of factors and totals

    @cached_property
    def name(self) -> str:
        return f"program_{hashlib.sha256(repr(self).encode()).hexdigest()[:24]}"

    @cached_property
    def read(self) -> set[str]:
        return {self.operands[node.detail][0] for node in self.nodes if node.op == "load"}

    @cached_property
    def written(self) -> set[str]:
        return {self.operands[node.detail][0] for node in self.nodes if node.op == "store"}

    @cached_property
    def has_total(self) -> bool:
        return any(node.op == "total" for node in self.nodes)

    def pack(self, scalars: Mapping[str, float]) -> bytes:
        return self._layout.pack(*[scalars[name] for name, _ in self.scalars])

    @cached_property
    def _layout(self) -> struct.Struct:
        return struct.Struct("=" + "".join(_SCALAR_FORMATS[dtype] for _, dtype in self.scalars))


def _operator(op: str, *, swap: bool = False, result: str | None = None) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        other = self.like(other)
        return self.emit(op, result or self.dtype, *((other, self) if swap else (self, other)))

    return apply


class Value:
    """One element's worth of a tensor, with torch's spelling for the operations that kernels have."""

    def __init__(self, nodes: list[Node], node: Node) -> None:
        self.nodes, self.index, self.dtype = nodes, len(nodes), node.dtype
        nodes.append(node)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")  # >> keeps the sign
    __lt__, __gt__ = _operator("lt", result="bool"), _operator("lt", swap=True, result="bool")
    __eq__ = _operator("eq", result="bool")  # type: ignore[assignment]
    __ne__ = _operator("ne", result="bool")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel cannot branch on an element; use choose()")

    def sqrt(self) -> Value:
        return self.emit("sqrt", self.dtype, self)

    def abs(self) -> Value:
        return self.emit("abs", self.dtype, self)

    def clamp(self, min: Any = None, max: Any = None) -> Value:
        """Clamp as torch does, so that NaN stays NaN."""
        value = self if min is None else (self < min).choose(min, self)
        return value if max is None else (value > max).choose(max, value)

    def choose(self, if_true: Any, if_false: Value) -> Value:
        return self.emit("choose", if_false.dtype, self, if_false.like(if_true), if_false)

    def to(self, dtype: str) -> Value:
        """Convert between floats, to nearest, or between integers, keeping the sign or the low bits."""
        if (self.dtype, dtype) == ("float64", "float16"):  # processors have no instruction for this
            return self.to("float32").to(dtype)
        return self if dtype == self.dtype else self.emit("cast", dtype, self)

    def view(self, dtype: str) -> Value:
        return self.emit("view", dtype, self)

    def like(self, other: Any) -> Value:
        if not isinstance(other, Value):
            number = int(other) if self.dtype.startswith("int") else float(other)
            return Value(self.nodes, Node("constant", self.dtype, detail=number))
        if other.dtype != self.dtype:
            raise TypeError(f"a kernel mixes {self.dtype} and {other.dtype}")
        return other

    def emit(self, op: str, dtype: str, *inputs: Value, detail: Any = None) -> Value:
        return Value(self.nodes, Node(op, dtype, tuple(value.index for value in inputs), detail))
