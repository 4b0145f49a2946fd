"""How kernels read gradients, and read and write weights."""

import torch

from sharded_sf.kernels import Element, Launcher, Value, rounding
from sharded_sf.kernels.ranges import read_range, write_range
from sharded_sf.optim.entries import WeightEntry, local


def load_gradient(e: Element) -> Value:
    return e.load("grad") * e.scalar("grad_scale") if "copy" in e else e.load("grad")  # see `fusing`


def load_weight(e: Element) -> Value:
    """Load the weight with all its bits: a bf16 one has 16 more in "correction"."""
    weight = e.load("weight")
    return rounding.join_bf16(weight, e.load("correction")) if "correction" in e else weight


def store_weight(e: Element, value: Value) -> None:
    if "correction" in e:
        rounded, correction = rounding.split_bf16(value)
        e.store_bits("weight", rounded)
        e.store_bits("correction", correction)
    else:
        e.store("weight", value)
    if "copy" in e:  # the half-precision weight of which this one is the master
        e.store("copy", value)


def read_exact(e: Element) -> None:
    e.store("exact", load_weight(e))


def write_exact(e: Element) -> None:
    store_weight(e, e.load("exact"))


def read_weight(entry: WeightEntry, start: int, stop: int) -> torch.Tensor:
    """Return a range of a local weight with all its bits, as a flat tensor.

    Without correction bits, it may be a view.
    """
    parts = _ranges(entry, start, stop)
    if "correction" not in parts:
        return parts["weight"]
    exact = torch.empty_like(parts["weight"], dtype=torch.float32)
    Launcher().run(read_exact, {name: [part] for name, part in {**parts, "exact": exact}.items()}, [{}])
    return exact


def write_weight(entry: WeightEntry, start: int, values: torch.Tensor) -> None:
    parts = {"weight": values}
    if "correction" in entry.live_state():
        parts = {name: part.clone() for name, part in _ranges(entry, start, start + len(values)).items()}
        Launcher().run(write_exact, {name: [part] for name, part in {**parts, "exact": values.float()}.items()}, [{}])
    for name, part in parts.items():
        write_range(local(entry.param if name == "weight" else entry.state[name]).detach(), start, part)


def _ranges(entry: WeightEntry, start: int, stop: int) -> dict[str, torch.Tensor]:
    tensors = {"weight": entry.param, "correction": entry.live_state().get("correction")}
    return {name: read_range(local(t).detach(), start, stop) for name, t in tensors.items() if t is not None}


def correction_slot(dtype: torch.dtype, owner: str) -> dict[str, torch.dtype]:
    """Return the slot that keeps small updates from being rounded away, for a weight that has no fp32 master."""
    if dtype == torch.float16:
        raise TypeError(
            f"{owner} cannot train a bare float16 weight, whose updates would be rounded away. "
            "Use bfloat16 or float32 weights, or an engine that keeps float32 master weights."
        )
    return {"correction": torch.int16} if dtype == torch.bfloat16 else {}
