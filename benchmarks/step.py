"""The optimizer's step, in fp32, beside the peers: `python -m benchmarks.step`."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import optimi
import pytorch_optimizer
import schedulefree
import torch
from torch.profiler import ProfilerActivity, profile

import sharded_sf
from benchmarks.common import DEVICE, Shapes, cases, once, print_table, race

Maker = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]
BYTES_MOVED = {"full": 36, "lean": 28, "compact": 20, "Sophia": 24, "SophiaGPlus": 32, "StableAdamW": 36}
OURS: dict[str, Maker] = {
    name: partial(sharded_sf.RefinedSFAdamW, storage=name) for name in ("full", "lean", "compact")
}
BASELINES: dict[str, tuple[str, Maker]] = {
    "Sophia": ("pytorch_optimizer.SophiaH", partial(pytorch_optimizer.SophiaH, update_period=10**9)),
    "SophiaGPlus": ("pytorch_optimizer.SophiaH", partial(pytorch_optimizer.SophiaH, update_period=10**9)),
    "StableAdamW": ("optimi.StableAdamW", partial(optimi.StableAdamW, lr=1e-3, triton=DEVICE == "cuda")),
}


def peers() -> dict[str, Maker]:
    found: dict[str, Maker] = {
        "schedulefree": schedulefree.AdamWScheduleFree,
        "fused AdamW": partial(torch.optim.AdamW, fused=True),
    }
    if DEVICE == "cpu":
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        found["DeepSpeedCPUAdam"] = DeepSpeedCPUAdam
    elif importlib.util.find_spec("heavyball"):
        import heavyball

        found["heavyball"] = heavyball.SFAdamW
    return found


def build(makers: Mapping[str, Maker], shapes: Shapes) -> dict[str, torch.optim.Optimizer]:
    """Each has its own weights. Gradients are shared, except with peers that overwrite or consume them."""
    shared = [torch.randn(shape, device=DEVICE) for shape in shapes]
    optimizers = {}
    for name, make in makers.items():
        params = [torch.nn.Parameter(grad * 0.02) for grad in shared]
        for param, grad in zip(params, shared, strict=True):
            param.grad = grad.clone() if name in ("schedulefree", "heavyball") else grad
        optimizer = optimizers[name] = make(params)
        if name == "heavyball":
            optimizer.consume_grad = False
        if "SophiaH" in name:  # its Hessian is not part of a step's time, nor is ours
            optimizer.compute_hutchinson_hessian = lambda *args, **kwargs: None
        getattr(optimizer, "train", lambda: None)()
        optimizer.step()
    return optimizers


def time_steps(optimizers: Mapping[str, torch.optim.Optimizer], shapes: Shapes) -> tuple[dict[str, float], float]:
    """Seconds a step, and the bytes a second that a copy of as many parameters moves."""
    source = torch.ones(sum(torch.Size(shape).numel() for shape in shapes), device=DEVICE)
    copy = partial(source.clone().copy_, source)
    times = race({**{name: optimizer.step for name, optimizer in optimizers.items()}, "copy": copy})
    return times, 2 * source.nbytes / times.pop("copy")


def of_bandwidth(name: str, shapes: Shapes, seconds: float, bandwidth: float) -> str:
    return f"{BYTES_MOVED[name] * sum(torch.Size(shape).numel() for shape in shapes) / seconds / bandwidth:.0%}"


def temporary_mib(optimizer: torch.optim.Optimizer) -> str:
    """The peak of what torch allocates during a step."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        optimizer.step()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return f"{torch.tensor([0, *sizes]).cumsum(0).max() / 2**20:.0f}"


def schedule_free(selected: Mapping[str, Shapes], chart: Path | None) -> None:
    others, rows, extras, speeds = peers(), [], [], {}
    for case, shapes in selected.items():
        optimizers = build(OURS | others, shapes)
        times, bandwidth = time_steps(optimizers, shapes)
        speeds[case] = {name: times["schedulefree"] / seconds for name, seconds in times.items()}
        for name in OURS:
            ratios = [f"{times[peer] / times[name]:.2f}×" for peer in others]
            share = of_bandwidth(name, shapes, times[name], bandwidth)
            rows.append([case, name, f"{times[name] * 1e3:.3g}", *ratios, share])
        memory = [temporary_mib(optimizers[name]) for name in ("full", "schedulefree", "fused AdamW")]
        extras.append([case, *memory])
        del optimizers
    print_table("The step: times as fast as each peer", ["Case", "Storage", "ms", *others, "of copy bandwidth"], rows)
    print_table("A step's temporaries, MiB", ["Case", "full", "schedulefree", "fused AdamW"], extras)
    if chart:
        draw(speeds, chart)


def baselines(selected: Mapping[str, Shapes]) -> None:
    rows = []
    for case, shapes in selected.items():
        ours = {name: getattr(sharded_sf, name) for name in BASELINES}
        times, bandwidth = time_steps(build(ours | dict(BASELINES.values()), shapes), shapes)
        for name, (peer, _) in BASELINES.items():
            share = of_bandwidth(name, shapes, times[name], bandwidth)
            rows.append([case, name, f"{times[name] * 1e3:.3g}", f"{times[peer] / times[name]:.1f}× {peer}", share])
    print_table("The baselines' step", ["Case", "Optimizer", "ms", "Speed", "of copy bandwidth"], rows)


def first_step() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-m", "benchmarks.step", "--only-first-step"]
        seconds = [subprocess.check_output(command, env=environment, text=True).split()[-1] for _ in range(2)]
    print_table("The first step of a process, s", ["Compiling", "From the cache on disk"], [seconds])


def draw(speeds: Mapping[str, Mapping[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes, names = figure.subplots(), list(next(iter(speeds.values())))
    for index, name in enumerate(names):
        places = [case + (index - (len(names) - 1) / 2) / (len(names) + 1) for case in range(len(speeds))]
        colour = ["#08519c", "#3182bd", "#6baed6", "#d94801", "#636363", "#bdbdbd"][index]
        axes.bar(places, [speed[name] for speed in speeds.values()], 1 / (len(names) + 1), label=name, color=colour)
    axes.set_xticks(range(len(speeds)), list(speeds))
    axes.set_ylabel(f"steps a second on the {DEVICE.replace('cuda', 'gpu').upper()}, schedulefree = 1")
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)


def run(only: str = "", chart: Path | None = None) -> None:
    selected = {case: shapes for case, shapes in cases().items() if only in case}
    schedule_free(selected, chart)
    baselines({case: shapes for case, shapes in selected.items() if case in ("124M model", "448 small tensors")})
    first_step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("--chart", type=Path, help="a PNG to write")
    parser.add_argument("--only-first-step", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only_first_step:
        weight = torch.ones(1000, device=DEVICE, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        print(f"{once(sharded_sf.RefinedSFAdamW([weight]).step):.2f}")
    else:
        run(arguments.only, arguments.chart)
