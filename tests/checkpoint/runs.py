"""A look at a live run that does not go through the checkpoint code."""

import math

import torch
import torch.distributed as dist

from sharded_sf.optim.attach import engine_of
from sharded_sf.optim.entries import local
from tests.format.samples import assert_same_bits

OPTIONS = {"weight_decay": 0.1, "warmup_steps": 5, "decoupling_c": 40.0}


def train(run, first, last):
    for step in range(first, last + 1):
        run.step(step)
    return run


def whole_state(run):
    """Every state tensor by parameter and slot, put together from all ranks, and each parameter's counters."""
    engine, mine = engine_of(run.model, run.optimizer), []
    for shard in engine.shards():
        for key, value in engine.optimizer.state.get(shard.tensor, {}).items():
            for offset, piece, _ in shard.spans:
                if isinstance(value, torch.Tensor) and key != "step":
                    mine.append((piece, key, local(value).flatten()[offset : offset + piece.numel].cpu().clone()))
                elif value is not None:
                    mine.append((piece, key, torch.tensor(float(value), dtype=torch.float64)))
    everyone = [mine] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(everyone) > 1:
        dist.all_gather_object(everyone, mine)
    state = {}
    for piece, key, values in (item for items in everyone for item in items):
        if values.dim() == 0:
            state[piece.name, key] = values
            continue
        whole = state.setdefault((piece.name, key), values.new_zeros(piece.shape))
        indices = torch.arange(math.prod(piece.shape)).view(piece.shape)
        box = indices[tuple(slice(at, at + n) for at, n in zip(piece.offset, piece.size, strict=True))]
        whole.view(-1)[box.flatten()[piece.start : piece.stop]] = values
    return {key: value for key, value in state.items() if "frozen" not in key[0]}


def everything(run):
    """All that training goes on from."""
    weights = {(name, "seen"): weight for name, weight in run.seen().items()}
    groups = [{k: v for k, v in group.items() if k != "params"} for group in bare(run).param_groups]
    text = torch.frombuffer(bytearray(repr([sorted(group.items()) for group in groups]).encode()), dtype=torch.uint8)
    return whole_state(run) | weights | {"buffer": run.module.statistics.cpu().clone(), "groups": text}


def bare(run):
    return engine_of(run.model, run.optimizer).optimizer


def assert_same_run(run, expected):
    assert_same_bits(everything(run), expected)


def assert_close(actual, expected, tolerance=1e-6):
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(
            actual[name].double(), expected[name].double(), rtol=0, atol=tolerance, msg=str(name)
        )


def on_one_rank(function, *args):
    if not dist.is_initialized() or dist.get_rank() == 0:
        function(*args)
    if dist.is_initialized():
        dist.barrier()


def one_group(model):
    return [{"params": list(model.parameters())}]
