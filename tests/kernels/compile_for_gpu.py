"""Compiles kernels for an H100, which needs no GPU, and checks the machine code's outline."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sharded_sf.engines.deepspeed import fused
from sharded_sf.kernels import gpu
from sharded_sf.kernels.element import trace
from sharded_sf.optim import stable_adamw
from sharded_sf.optim.storage import Full, Lean, full
from sharded_sf.rules.adam import ADAM

FP32, BF16 = torch.float32, torch.bfloat16
KERNELS = [
    (Full.step_kernel(ADAM), dict.fromkeys(["weight", "grad", "z", "x", "v"], FP32)),
    (Full.step_kernel(ADAM), dict.fromkeys(["weight", "grad", "z", "x", "v"], torch.float64)),
    (full._swap, {"weight": torch.float16, "z": FP32, "x": FP32}),
    (Lean.step_kernel(ADAM), {"weight": FP32, "grad": BF16, "d": FP32, "v": FP32, "copy": BF16}),
    (Lean.step_kernel(ADAM), {"weight": BF16, "grad": BF16, "d": torch.float16, "v": BF16, "correction": torch.int16}),
    (stable_adamw._step, dict.fromkeys(["weight", "grad", "m", "v"], FP32)),
    (fused._square, {"grad": BF16}),
]


def compile_for_h100(function, operands):
    program = trace(function, tuple(operands), tuple(operands.values()))
    real = program.real.replace("float", "*fp")
    signature = {"words": "*i64", "row_of_block": "*i32", "factors": real, "partial": real}
    source = ASTSource(gpu.build(program.name, program), signature)
    return triton.compile(source, GPUTarget("cuda", 90, 32), gpu.OPTIONS)


if __name__ == "__main__":
    for function, operands in KERNELS:
        assembly = compile_for_h100(function, operands).asm["ptx"]
        loads = re.findall(r"(@%p\d+ )?ld\.global(?:\.\w+)*?\.(?:v4\.b32|v2\.b64)", assembly)
        bytes_for_a_thread = sum(dtype.itemsize for name, dtype in operands.items() if name != "copy") * 8
        assert len(loads) * 16 == bytes_for_a_thread, f"{function}: whole blocks, and only they, load 16 bytes at once"
        assert not re.search(r"\bfma\.|\.approx|div\.full", assembly), f"{function} is not exactly rounded"
