"""Accelerate sits on top of an engine, and on CPUs can leave its ranks unjoined without a word."""

import os
import sys


def check_ranks_are_joined() -> None:
    if "accelerate" not in sys.modules:
        return
    from accelerate.state import PartialState, is_initialized

    if is_initialized() and PartialState().num_processes < (started := int(os.environ.get("WORLD_SIZE", 1))):
        raise RuntimeError(
            f"{started} processes were started (WORLD_SIZE), but Accelerate runs each of them alone, so they "
            "would train separate models. On CPUs it never selects FSDP; for DDP set ACCELERATE_USE_CPU=true "
            "(Trainer: use_cpu=True), and for DeepSpeed pass InitProcessGroupKwargs(backend='gloo')."
        )
