"""Refined Schedule-Free AdamW for DeepSpeed ZeRO and FSDP.

Names load on first use, so that the checkpoint tool starts without torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "RefinedSFAdamW": "optim",
    "averaged": "optim",
    "attach": "engines",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
