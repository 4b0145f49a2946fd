"""How kernels read gradients, and read and write weights."""

import torch

from sharded_sf.kernels import Element, Value, rounding


def load_gradient(e: Element) -> Value:
    return e.load("grad") * e.scalar("grad_scale") if "copy" in e else e.load("grad")  # see `fusing`


def load_weight(e: Element) -> Value:
    """The weight with all its bits: a bf16 one has 16 more in "correction"."""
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


def correction_slot(dtype: torch.dtype, owner: str) -> dict[str, torch.dtype]:
    """What a weight needs so that small updates are not rounded away, when it is the only copy."""
    if dtype == torch.float16:
        raise TypeError(
            f"{owner} cannot train a bare float16 weight, whose updates would be rounded away. "
            "Use bfloat16 or float32 weights, or an engine that keeps float32 master weights."
        )
    return {"correction": torch.int16} if dtype == torch.bfloat16 else {}
