"""What each storage loses over a long run, with the loop closed: `python -m benchmarks.long_runs`.

The problem is a noisy quadratic whose best weights lie near 1, and each gradient is taken at that optimizer's own y.
"""

import argparse

import torch

import sharded_sf
from benchmarks.common import print_table

STORAGES = ("full", "lean", "compact")


def excess_losses(steps: int, lr: float, beta1: float = 0.95, size: int = 2048) -> dict[str, float]:
    """Each storage's excess loss at x, over that of float64 on the same noise."""
    generator = torch.Generator().manual_seed(0)
    best = 1 + 0.2 * torch.randn(size, generator=generator, dtype=torch.float64)
    curvature = torch.logspace(-0.5, 0.5, size, dtype=torch.float64) * 1e3 / (lr * steps)  # it settles many times over
    start = (best + 100 * lr * torch.randn(size, generator=generator)).float()
    weights = {"float64": start.double(), **{storage: start.clone() for storage in STORAGES}}
    optimizers = {}
    for name, weight in weights.items():
        weight.grad = torch.zeros_like(weight)
        options = {"betas": (beta1, 0.99), "decoupling_c": 5 / (1 - beta1)}
        optimizers[name] = sharded_sf.RefinedSFAdamW([weight], lr, storage=name.replace("float64", "full"), **options)
    for _ in range(steps):
        offset = torch.randn(size, generator=generator) - curvature * best
        for name, weight in weights.items():
            weight.grad.copy_(torch.addcmul(offset, curvature, weight))
            optimizers[name].step()
    with sharded_sf.averaged(list(optimizers.values())):
        losses = {name: (curvature * (weight - best).square()).sum().item() for name, weight in weights.items()}
    return {storage: losses[storage] / losses["float64"] for storage in STORAGES}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--beta1", type=float, default=0.95)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    ratios = excess_losses(arguments.steps, arguments.lr, arguments.beta1)
    title = f"Excess loss at x over float64's, after {arguments.steps:,} steps at lr {arguments.lr:g}"
    print_table(title, list(ratios), [[f"{ratio:.3f}×" for ratio in ratios.values()]])
