"""Trying a compiled kernel against the eager backend, before it is trusted with a model."""

import logging
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

from sharded_sf.kernels import eager
from sharded_sf.kernels.table import AddressTable, ElementRun
from sharded_sf.kernels.trace import Program

DEVICE_TYPES = {"cuda"}  # where the compiler and the hardware are too many for the tests to cover

# Why each program failed its trial on a device, or None if it passed.
verdicts: dict[tuple[str, torch.device], str | None] = {}


def passes_trial(backend: ModuleType, program: Program, dtypes: Sequence[torch.dtype], device: torch.device) -> bool:
    """Tell whether a backend builds the program and gives the eager backend's bits. The first call tries it."""
    if device.type not in DEVICE_TYPES:
        return True
    key = program.name, device
    if key not in verdicts:
        is_first_failure = not any(verdicts.values())
        verdicts[key] = _fault_in(backend, program, dtypes, device)
        if verdicts[key] and is_first_failure:
            logging.getLogger(__name__).warning(
                "A kernel of sharded_sf %s. Plain torch operations take its place on %s: they give the right result, "
                "but are several times slower. `sharded-sf check` says more.",
                *(verdicts[key], device),
            )
    return verdicts[key] is None


def _fault_in(backend: ModuleType, program: Program, dtypes: Sequence[torch.dtype], device: torch.device) -> str | None:
    random = np.random.default_rng(0)
    numel = 2 * backend.BLOCK + 37  # whole blocks and a tail, which run different code
    names = [name for name, _ in program.operands]
    expected = [_sample(random, name, numel).to(device, dtype) for name, dtype in zip(names, dtypes, strict=True)]
    scalars = {name: 12345 if "int" in dtype else random.uniform(0.1, 0.9) for name, dtype in program.scalars}
    factor = torch.full((1,), 0.75, dtype=getattr(torch, program.real), device=device)
    _make_weights_match(program, expected, scalars, factor)
    found = [tensor.clone() for tensor in expected]
    total = eager.run(program, expected, 0, scalars, factor)

    table = AddressTable(program, [(0, ElementRun(0, numel, 0))], backend.BLOCK, device)
    table.point_at({name: [tensor.data_ptr()] for name, tensor in zip(names, found, strict=True)})
    sums = factor.new_zeros(table.blocks)
    try:
        backend.launch(table, table.words(program.pack(scalars), [0]), factor, sums)
    except Exception as error:  # Triton passes on whatever its compilers and loaders raise
        return f"cannot be built ({type(error).__name__}: {error}; Triton needs a C compiler and Python.h)"
    for name, ours, theirs in zip(names, found, expected, strict=True):
        if wrong := int((~torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)).sum()):
            return f"disagrees with plain torch in {wrong} of {numel} elements of {name}"
    if total is not None and not torch.isclose(sums.sum(), total, rtol=1e-4, equal_nan=True):
        return "disagrees with plain torch in its sum"
    return None


def _make_weights_match(
    program: Program, tensors: list[torch.Tensor], scalars: dict[str, float], factor: torch.Tensor
) -> None:
    """Set part of the sample's weights to the values that the kernel expects of them.

    Kernels look for edits by comparing a weight with what it should be. Random weights never equal that.
    """
    weights = [tensor for (name, _), tensor in zip(program.operands, tensors, strict=True) if name == "weight"]
    values = eager.node_values(program, [tensor.clone() for tensor in tensors], 0, scalars, factor)
    compared = [values[node.inputs[1]] for node in program.nodes if node.op in ("eq", "ne")]
    compared = [value for value in compared if value.is_floating_point() and value.dim()]
    for weight in weights:
        for first, value in enumerate(compared):
            weight[first :: len(compared) + 1] = value[first :: len(compared) + 1]


def _sample(random: np.random.Generator, operand: str, numel: int) -> torch.Tensor:
    """Draw random values for an operand. State is positive, because rules take its square root."""
    return torch.from_numpy(random.uniform(-2 if operand in ("weight", "grad") else 0.01, 2, numel))
