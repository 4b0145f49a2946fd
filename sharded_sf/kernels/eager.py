"""The backend for every other device: a program as torch operations."""

from collections.abc import Mapping, Sequence

import torch

from sharded_sf.kernels.trace import Program

_TORCH_NAMES = {"choose": "where", "shl": "bitwise_left_shift", "shr": "bitwise_right_shift"}
_TORCH_NAMES |= {op: f"bitwise_{op}" for op in ("and", "or", "xor")}


def run(
    program: Program,
    tensors: Sequence[torch.Tensor],
    position: int,
    scalars: Mapping[str, float],
    factor: torch.Tensor | None,
) -> torch.Tensor | None:
    """Run on flat tensors, which are short because every node makes a temporary. Returns the total, if any."""
    values = node_values(program, tensors, position, scalars, factor)
    return values[-1] if program.has_total else None


def node_values(
    program: Program,
    tensors: Sequence[torch.Tensor],
    position: int,
    scalars: Mapping[str, float],
    factor: torch.Tensor | None,
) -> list[torch.Tensor]:
    """Run the program, and return the value of each of its nodes. A total is the last."""
    device, numel = tensors[0].device, len(tensors[0])
    values: list[torch.Tensor] = []
    for node in program.nodes:
        inputs, dtype = [values[i] for i in node.inputs], getattr(torch, node.dtype)
        match node.op:
            case "load":
                value = tensors[node.detail].view(dtype).clone()
            case "store":
                value = tensors[node.detail].view(dtype).copy_(inputs[0])
            case "scalar":
                value = torch.full((), scalars[program.scalars[node.detail][0]], dtype=dtype, device=device)
            case "constant":
                value = torch.full((), node.detail, dtype=dtype, device=device)
            case "factor":
                assert factor is not None
                value = factor.to(device, dtype)
            case "position":
                value = torch.arange(position, position + numel, device=device).to(dtype)
            case "total":
                value = inputs[0].sum()
            case "cast":
                value = inputs[0].to(dtype)
            case "view":
                value = inputs[0].view(dtype)
            case op:
                value = getattr(torch, _TORCH_NAMES.get(op, op))(*inputs)
        values.append(value)
    return values
