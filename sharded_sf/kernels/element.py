"""The view that a kernel's function has of its tensors: one element of each."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from sharded_sf.kernels import rounding
from sharded_sf.kernels.trace import Node, Program, Value

Scalars = TypeVar("Scalars", bound=tuple)


class Element:
    """One element of each of a kernel's tensors.

    Loads widen to the type of the arithmetic, fp32 or fp64, and stores round to the operand's type.
    """

    def __init__(self, dtypes: dict[str, str]) -> None:
        self.dtypes = dtypes
        self.real = "float64" if "float64" in dtypes.values() else "float32"
        self._nodes: list[Node] = []
        self._total: Value | None = None
        self._scalars: dict[tuple[str, str], int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.dtypes

    def load(self, name: str) -> Value:
        return self._widen(name, self._source("load", self._in_memory(name), self._column(name)))

    def store(self, name: str, value: Value) -> None:
        self.store_bits(name, self._narrow(name, value))

    def store_bits(self, name: str, bits: Value) -> None:
        if bits.dtype != self._in_memory(name):
            raise TypeError(f"a kernel stores {bits.dtype} in {name}, which is {self.dtypes[name]}")
        bits.emit("store", self._in_memory(name), bits, detail=self._column(name))

    def rounded(self, name: str, value: Value) -> Value:
        """Return what `load` would give after `store`."""
        return self._widen(name, self._narrow(name, value))

    def rounded_to_bf16(self, value: Value) -> Value:
        return rounding.from_bf16(rounding.to_bf16(value.to("float32"))).to(self.real)

    def _widen(self, name: str, bits: Value) -> Value:
        if self.dtypes[name] == "int16":
            return bits
        return (rounding.from_bf16(bits) if self.dtypes[name] == "bfloat16" else bits).to(self.real)

    def _narrow(self, name: str, value: Value) -> Value:
        if self.dtypes[name] == "bfloat16":
            return rounding.to_bf16(value.to("float32"))
        return value.to(self.dtypes[name])

    def scalar(self, name: str, dtype: str | None = None) -> Value:
        dtype = dtype or self.real
        return self._source("scalar", dtype, self._scalars.setdefault((name, dtype), len(self._scalars)))

    def scalars(self, kind: type[Scalars]) -> Scalars:
        """Return a named tuple of the scalars that have its fields' names."""
        fields: Any = kind
        return fields._make(map(self.scalar, fields._fields))

    def factor(self) -> Value:
        return self._source("factor", self.real)

    def position(self) -> Value:
        return self._source("position", "int32")

    def add_to_sum(self, value: Value) -> None:
        """Add `value` to the sum that the launch returns for each run. Booleans are counted."""
        if value.dtype == "bool":
            value = value.choose(1, self._source("constant", self.real, 0.0))
        if value.dtype != self.real or not self._varies(value):
            raise TypeError(f"a kernel can total only a {self.real} or a boolean that depends on the element")
        self._total = value if self._total is None else self._total + value

    def _varies(self, value: Value) -> bool:
        """Tell whether a value depends on the element.

        Backends differ in how often they would count a value that is the same for all elements.
        """
        varies: list[bool] = []
        for node in self._nodes:
            varies.append(node.op in ("load", "position") or any(varies[i] for i in node.inputs))
        return varies[value.index]

    def program(self) -> Program:
        if self._total is not None:
            self._total.emit("total", self.real, self._total)
        operands = tuple((name, self._in_memory(name)) for name in self.dtypes)
        return Program(operands, tuple(self._scalars), tuple(self._nodes), self.real)

    def _source(self, op: str, dtype: str, detail: Any = None) -> Value:
        return Value(self._nodes, Node(op, dtype, detail=detail))

    def _column(self, name: str) -> int:
        return list(self.dtypes).index(name)

    def _in_memory(self, name: str) -> str:
        return "int16" if self.dtypes[name] == "bfloat16" else self.dtypes[name]


Function = Callable[[Element], None]


@cache
def trace(function: Function, names: tuple[str, ...], dtypes: tuple[torch.dtype, ...]) -> Program:
    element = Element({name: str(dtype).removeprefix("torch.") for name, dtype in zip(names, dtypes, strict=True)})
    function(element)
    return element.program()
