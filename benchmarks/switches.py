"""Going to x and back, beside `schedulefree`, and what the hooks cost a loop: `python -m benchmarks.switches`."""

import argparse
from collections.abc import Callable
from functools import partial

import schedulefree
import torch
from torch import nn

import sharded_sf
from benchmarks.common import DEVICE, Shapes, cases, print_table, race

STORAGES = ("full", "lean", "compact")


class Weights(nn.Module):
    """Its forward pass does nothing, so that only the hooks are timed."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape, device=DEVICE) * 0.02 for shape in shapes)

    def forward(self) -> None:
        pass


def trained(make: Callable[..., torch.optim.Optimizer], shapes: Shapes) -> tuple[Weights, torch.optim.Optimizer]:
    model = Weights(shapes)
    optimizer = make(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for _ in range(2):
        model()
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def by_hand(optimizer: torch.optim.Optimizer) -> None:
    optimizer.eval()
    optimizer.train()


def by_hooks(model: Weights) -> None:
    """A validation pass and a training pass. Setting the flag leaves out torch's own walk over the modules."""
    model.training = False
    with torch.no_grad():
        model()
    model()


def switches(only: str) -> None:
    rows = []
    for case, shapes in cases().items():
        for storage in STORAGES if only in case else ():
            model, ours = trained(partial(sharded_sf.RefinedSFAdamW, storage=storage, decoupling_c=None), shapes)
            _, peer = trained(schedulefree.AdamWScheduleFree, shapes)
            ways = {"peer": partial(by_hand, peer), "hand": partial(by_hand, ours), "hooks": partial(by_hooks, model)}
            times = race(ways)
            ratios = [f"{times[way] / times['peer']:.2f}×" for way in ("hand", "hooks")]
            rows.append([case, storage, f"{times['peer'] * 1e3:.3g}", *ratios])
            del model, ours, peer, ways
    header = ["Case", "Storage", "schedulefree, ms", "Ours, eval() and train()", "Ours, by the hooks"]
    print_table("To x and back: our time over schedulefree's", header, rows)


def idle_hooks() -> None:
    """Two loops on one tiny weight, which differ only in the hooks."""

    def iteration(model: Weights, optimizer: torch.optim.Optimizer) -> None:
        model.train()
        model()
        optimizer.step()

    runs = {}
    for follow in True, False:
        model, optimizer = trained(sharded_sf.RefinedSFAdamW, [(33, 7)])
        sharded_sf.attach(model, optimizer, follow=follow)
        model.weights[0].grad = torch.zeros_like(model.weights[0])
        runs[str(follow)] = partial(iteration, model, optimizer)
    times = race(runs, rounds=41)
    rows = [[f"{times['False'] * 1e6:.1f}", f"{(times['True'] - times['False']) * 1e6:.1f}"]]
    print_table("A loop that never looks, µs a step", ["With follow=False", "More with the hooks"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    switches(parser.parse_args().only)
    idle_hooks()
