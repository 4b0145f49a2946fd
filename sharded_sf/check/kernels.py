"""Checks of each optimizer's kernel on this rank's device: its result, and its speed beside fused AdamW's."""

from typing import Any

import torch
from torch import nn

import sharded_sf
from sharded_sf.check.findings import CheckFailed
from sharded_sf.check.timing import best_seconds, own_device
from sharded_sf.kernels import batch, trial

REMEDY = (
    "If it cannot be built, install a C compiler and Python's headers (gcc, python3-dev), and the Triton that belongs "
    "to your torch. If it disagrees, try another device, and report this table."
)

_STORAGES = [{"storage": storage} for storage in ("full", "lean", "compact")]
OPTIMIZERS: dict[str, list[dict[str, Any]]] = {
    "RefinedSFAdamW": _STORAGES,
    "RefinedSFMuon": _STORAGES,
    "Muon": [{}],
    "Sophia": [{"tokens_per_step": 100}],
    "SophiaGPlus": [{"tokens_per_step": 100}],
    "StableAdamW": [{}],
}
_STEPS = 12
_TIMED_WIDTH = {"cpu": 256, "cuda": 2048}


def check_optimizer(name: str) -> str:
    """Compare a few steps with the same equations in float64, worked out by plain torch operations on the CPU."""
    device, speeds, worst = own_device(), [], 0.0
    adamw_seconds = _step_seconds(torch.optim.AdamW, {"fused": True}, device)
    for options in OPTIMIZERS[name]:
        label = options.get("storage", "")
        with batch.eager_only():
            expected = _movement(name, options | ({"storage": "full"} if label else {}), "cpu", torch.float64)
        error = float((_movement(name, options, device, torch.float32) - expected).norm() / expected.norm())
        # Muon's matrices travel in bf16, and compact storage has 16 bits.
        tolerance = 0.05 if "Muon" in name else 0.01 if label == "compact" else 1e-4
        if not error <= tolerance:
            raise CheckFailed(f"{label and label + ' storage: '}the steps are off by {error:.2g} of their length")
        speeds.append(f"{label} {adamw_seconds / _step_seconds(getattr(sharded_sf, name), options, device):.2f}×")
        worst = max(worst, error)
    if batch.backend(device) is None:
        raise CheckFailed(f"{'Triton' if device.type == 'cuda' else 'numba'} cannot be used, so the step is slow")
    if fault := next(filter(None, trial.verdicts.values()), None):
        raise CheckFailed(f"a kernel {fault}, so plain torch takes its place")
    what = "speed with Newton–Schulz" if "Muon" in name else "speed"
    return f"error {worst:.0e}; {what} over fused AdamW: {', '.join(speed.strip() for speed in speeds)}"


def _movement(name: str, options: dict[str, Any], device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
    """Return how far some seeded gradients move the model, which for Schedule-Free is x."""
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, 48), nn.Linear(48, 131), nn.Linear(131, 48)).to(device, dtype)

    def draw(weight: torch.Tensor) -> torch.Tensor:
        return torch.randn(weight.shape, generator=generator).to(weight)

    for weight in model.parameters():
        weight.data.copy_(draw(weight) / 8)
    start = nn.utils.parameters_to_vector(model.parameters())
    optimizer = _attached(getattr(sharded_sf, name), model, options | {"lr": 0.01, "weight_decay": 0.1})
    for _ in range(_STEPS):
        for weight in model.parameters():
            weight.grad = draw(weight)
        if isinstance(optimizer, sharded_sf.Sophia):
            optimizer.update_hessian()
        optimizer.step()
    with sharded_sf.averaged(optimizer):
        return (nn.utils.parameters_to_vector(model.parameters()) - start).detach().to("cpu", torch.float64)


def _step_seconds(kind: Any, options: dict[str, Any], device: torch.device) -> float:
    width = _TIMED_WIDTH[device.type]
    model = nn.Sequential(*(nn.Linear(width, width, bias=False, device=device) for _ in range(16)))
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    return best_seconds(_attached(kind, model, options).step)


def _attached(kind: Any, model: nn.Module, options: dict[str, Any]) -> Any:
    optimizer = kind(model.parameters(), **options)
    if kind is not torch.optim.AdamW:
        sharded_sf.attach(model, optimizer)
    return optimizer
