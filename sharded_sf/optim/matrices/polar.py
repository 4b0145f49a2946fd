"""The orthogonal factor of a batch of matrices, by Newton–Schulz iteration."""

from functools import cache

import torch

# Jordan's coefficients. They bring singular values quickly to between about 0.7 and 1.2, and no nearer to 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
STEPS = 5


def multiplications(rows: int, columns: int) -> int:
    """Count the multiplications that orthogonalising one matrix takes."""
    short, long = sorted((rows, columns))
    return STEPS * short * short * (2 * long + short)


@cache
def working_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 where the device multiplies it natively.

    Elsewhere that is emulated, and fp32 is several times as fast.
    """
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        features = torch.cpu.get_capabilities()
        native = device.type != "cpu" or any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def orthogonalise_(matrices: torch.Tensor, scale: float) -> None:
    """Replace each matrix of a batch with `scale` times its approximate polar factor. A zero matrix stays zero."""
    with torch.autocast(matrices.device.type, enabled=False):
        x = matrices.to(working_dtype(matrices.device))
        norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
        x = x * (1 / norms.clamp(min=1e-30)).to(x.dtype)
        tall = x.shape[1] > x.shape[2]  # the Gram matrix is taken on the short side, with no transposed copy
        for step in range(1, STEPS + 1):
            gram = x.mT @ x if tall else x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
            factor = scale if step == STEPS else 1.0
            x = torch.baddbmm(x, *((x, polynomial) if tall else (polynomial, x)), beta=_A * factor, alpha=factor)
        matrices.copy_(x)
