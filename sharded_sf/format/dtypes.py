"""The element types that a checkpoint can hold, under the names that torch and numpy share."""

from typing import NamedTuple


class Dtype(NamedTuple):
    code: str  # as safetensors spells it
    size: int


DTYPES = {
    "float64": Dtype("F64", 8),
    "float32": Dtype("F32", 4),
    "float16": Dtype("F16", 2),
    "bfloat16": Dtype("BF16", 2),
    "float8_e4m3fn": Dtype("F8_E4M3", 1),
    "float8_e5m2": Dtype("F8_E5M2", 1),
    "complex64": Dtype("C64", 8),
    "int64": Dtype("I64", 8),
    "int32": Dtype("I32", 4),
    "int16": Dtype("I16", 2),
    "int8": Dtype("I8", 1),
    "uint64": Dtype("U64", 8),
    "uint32": Dtype("U32", 4),
    "uint16": Dtype("U16", 2),
    "uint8": Dtype("U8", 1),
    "bool": Dtype("BOOL", 1),
}
# The types that a cast converts between. Values in 8 bits mean nothing without their scales.
WEIGHT_DTYPES = ("float64", "float32", "float16", "bfloat16")
