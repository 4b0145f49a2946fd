"""The orthogonal factor of a batch of matrices, by Newton–Schulz iteration."""

from functools import cache

import torch

# Jordan's coefficients. They bring singular values quickly to between about 0.7 and 1.2, and no nearer to 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
STEPS = 5
# A matrix with a smaller norm is not scaled up in full, so an idle expert comes to rest as its momentum fades. The
# floor must also lie far above 1e-19, where squares vanish in fp32 and the norm comes out too small.
_LEAST_NORM = 1e-7
_CPU_BATCH = 1 << 22  # elements; a larger batch falls out of the cache


def multiplications(rows: int, columns: int) -> int:
    """Count the multiplications that orthogonalising one matrix takes."""
    short, long = sorted((rows, columns))
    return sum(short * short * (2 * long + (4 * steps - 3) * short) for steps in _passes(rows, columns))


def _passes(rows: int, columns: int) -> tuple[int, ...]:
    """Return how many steps each pass over the matrix takes.

    A pass of two steps saves two products with the long side, for three more with the short one. A pass of three
    would magnify bf16's rounding errors.
    """
    is_oblong = max(rows, columns) > 1.5 * min(rows, columns)
    return (2,) * (STEPS // 2) + (1,) * (STEPS % 2) if is_oblong else (1,) * STEPS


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
    on_cpu = matrices.device.type == "cpu"
    batches = matrices.split(max(1, _CPU_BATCH // matrices[0].numel())) if on_cpu else [matrices]
    with torch.autocast(matrices.device.type, enabled=False):
        for batch in batches:
            torch.mul(_polar(batch.to(working_dtype(batch.device))), scale, out=batch)


def _polar(x: torch.Tensor) -> torch.Tensor:
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = x * (1 / norms.clamp(min=_LEAST_NORM)).to(x.dtype)
    tall = x.shape[1] > x.shape[2]  # the Gram matrix is taken on the short side, with no transposed copy
    for steps in _passes(*x.shape[1:]):
        factor = _factor(x.mT @ x if tall else x @ x.mT, steps)
        x = x @ factor.mT if tall else factor @ x
    return x


def _factor(gram: torch.Tensor, steps: int) -> torch.Tensor:
    """Return the F for which some steps turn X into F·X, given the Gram matrix X·Xᵀ."""
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    diagonal = factor.diagonal(dim1=1, dim2=2)
    diagonal.copy_(diagonal.float() + _A)  # `add_` would round a itself to bf16, which doubles the error
    return factor if steps == 1 else _factor(factor @ gram @ factor, steps - 1) @ factor
