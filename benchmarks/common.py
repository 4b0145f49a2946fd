"""Shapes, timing and tables."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

import torch

Shapes = list[tuple[int, ...]]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def llama(layers: int, width: int, hidden: int, vocabulary: int, kv_width: int | None = None) -> Shapes:
    attention = [(width, width)] * 2 + [(kv_width or width, width)] * 2
    return [(vocabulary, width), (width,)] + layers * [*attention, *[(hidden, width)] * 3, (width,), (width,)]


def cases() -> dict[str, Shapes]:
    """The last two are shapes that nothing was tuned on."""
    rng = random.Random(0)
    large = {"1.2B model": llama(16, 2048, 8192, 128256, 512), "flat 500M": [(500_000_000,)]}
    return {
        "124M model": llama(12, 768, 2048, 50304),
        **(large if DEVICE == "cuda" else {"flat 64M": [(64_000_000,)]}),
        "448 small tensors": [(128, 128), (128,)] * 224,
        "odd sizes, 37M": [(rng.randrange(1, 900), rng.randrange(1, 900)) for _ in range(181)],
        "8 tiny tensors": [(33, 7)] * 8,
    }


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def once(function: Callable[[], object]) -> float:
    """Seconds."""
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def race(functions: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """Median seconds a call. The contestants take turns, so that noise hits them alike."""
    repeats = {name: (once(f), max(1, int(0.05 / once(f))))[1] for name, f in functions.items()}
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(0.01)  # the last contestant's OpenMP threads spin for a while
            times[name].append(once(lambda f=function, n=repeats[name]: [f() for _ in range(n)]) / repeats[name])
    return {name: statistics.median(values) for name, values in times.items()}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in chain([header, ["---"] * len(header)], rows):  # each row shows as soon as it is made
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
