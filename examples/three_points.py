"""Draw z, y and x as they go down a narrow valley with noisy gradients: `python three_points.py PICTURE.png`."""

import sys

import torch
from matplotlib.figure import Figure

import sharded_sf


def loss(along, across):
    return 0.02 * (along - 9) ** 2 + across**2


torch.manual_seed(1)
weight = torch.nn.Parameter(torch.tensor([0.0, 0.8]))
optimizer = sharded_sf.RefinedSFAdamW([weight], lr=0.2, betas=(0.7, 0.99), decoupling_c=10)
paths = {point: [weight.tolist()] for point in "zyx"}
for _ in range(90):
    weight.grad = torch.autograd.grad(loss(*weight), weight)[0] + torch.randn(2) * torch.tensor([0.15, 3.0])
    optimizer.step()
    for point, path in paths.items():
        path.append((weight if point == "y" else optimizer.state[weight][point]).tolist())

figure = Figure(figsize=(8, 3.2), layout="constrained")
axes = figure.subplots()
grid = torch.meshgrid(torch.linspace(-0.3, 10.5, 100), torch.linspace(-1.2, 1.2, 100), indexing="ij")
axes.contour(*grid, loss(*grid), levels=12, colors="0.85", linewidths=0.8)
labels = {"z": "z takes the steps", "y": "y, between them, gives the gradient", "x": "x, the average, is the model"}
for (point, path), width in zip(paths.items(), (0.8, 1.2, 2.5), strict=True):
    axes.plot(*zip(*path, strict=True), linewidth=width, label=labels[point])
axes.set(xticks=[], yticks=[], xlabel="along the valley", ylabel="across it")
figure.legend(loc="outside upper center", ncols=3, frameon=False)
figure.savefig(sys.argv[1], dpi=110)
