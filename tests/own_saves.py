"""Saving and resuming as each engine's own manual says, with no call of this package."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def save_model(run, folder):
    """Returns the weights that were saved, or None on a rank that has none."""
    if run.accelerator:
        weights = run.accelerator.get_state_dict(run.model)
    elif run.setup.deepspeed:
        run.model.save_16bit_model(folder)
        weights = torch.load(folder / "pytorch_model.bin") if dist.get_rank() == 0 else None
    else:
        weights = (run.module if run.setup.engine == "ddp" else run.model).state_dict()
    return weights and {
        name: t.to(t.device_mesh.device_type).full_tensor() if isinstance(t, DTensor) else t
        for name, t in weights.items()
    }


def save_run(run, folder):
    if run.accelerator:
        run.accelerator.save_state(folder / "run", safe_serialization=False)
    elif run.setup.deepspeed:
        run.model.save_checkpoint(folder / "run")
    else:  # the optimizer first, so that the model's look comes second
        torch.save([run.optimizer.state_dict(), run.model.state_dict()], folder / f"{dist.get_rank()}.pt")
    dist.barrier()


def load_run(run, folder):
    if run.accelerator:
        run.accelerator.load_state(folder / "run")
    elif run.setup.deepspeed:
        run.model.load_checkpoint(folder / "run")
    else:
        state, weights = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=False)
        run.optimizer.load_state_dict(state)
        run.model.load_state_dict(weights)
