"""State entries of weights that FSDP1 has flattened, in the form that `FSDP.optim_state_dict` can carry.

It gathers an entry only if all its slots have one type, and broadcasts only tensors. This does not depend on
`attach`, so that a save from an attached optimizer loads into a fresh one.
"""

from collections.abc import Mapping
from typing import Any

import torch

from sharded_sf.optim.storage import STORAGES


def is_flattened(param: torch.Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened")


def widen(entry: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Counters become tensors, and 16-bit slots fp32. No bit is lost."""
    counters = {name: value for name, value in entry.items() if not isinstance(value, torch.Tensor)}
    tensors = {**entry, **{name: torch.tensor(value, dtype=torch.float64) for name, value in counters.items()}}
    return {name: tensor.float() if tensor.itemsize == 2 else tensor for name, tensor in tensors.items()}


def narrow(entry: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """Give the 16-bit slots their types back."""
    dtypes = STORAGES[group["storage"]].saved_slots(torch.float32) if "storage" in group else {}
    dtypes = {slot: dtype for slot, dtype in {**dtypes, "correction": torch.int16}.items() if dtype.itemsize == 2}
    return {name: value.to(dtypes[name]) if name in dtypes else value for name, value in entry.items()}
