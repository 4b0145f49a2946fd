"""Refined Schedule-Free AdamW for DeepSpeed ZeRO and FSDP.

Names load on first use, so that the checkpoint tool starts without torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "RefinedSFAdamW": "optim",
    "RefinedSFMuon": "optim",
    "Muon": "optim",
    "Sophia": "optim",
    "SophiaGPlus": "optim",
    "StableAdamW": "optim",
    "averaged": "optim",
    "estimating_hessian": "optim",
    "unaveraged": "optim",
    "attach": "optim.attach",
    "averaged_batch_norm": "batch_norm",
    "register_with_deepspeed": "register",
    "save_checkpoint": "checkpoint.save",
    "load_checkpoint": "checkpoint.load",
    "load_weights": "checkpoint.load",
    "load_rank_state": "checkpoint.load",
    "import_checkpoint": "checkpoint.importers",
    "consolidate_checkpoint": "format.convert",
    "shard_checkpoint": "format.convert",
    "export_model": "format.convert",
    "inspect_checkpoint": "format.describe",
    "verify_checkpoint": "format.verify",
    "read_manifest": "format.manifest",
    "CheckpointError": "format.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "hf":
        return import_module(f"{__name__}.hf")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
