"""BatchNorm's running statistics are gathered at y, and are wrong for x."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from sharded_sf.optim import averaged


@contextmanager
def averaged_batch_norm(
    model: torch.nn.Module, optimizer: Any, batches: Iterable[Any], forward: Callable[[Any], Any] | None = None
) -> Iterator[None]:
    """As `averaged`, with the model in eval mode and its BatchNorm statistics recomputed at x from `batches`.

    Afterwards the statistics and modes are training's own again, and the recomputing has used up no random numbers.
    A layer that is in eval mode while the model trains is frozen, and keeps its statistics.

    Args:
        model: the module whose BatchNorm layers are recomputed.
        optimizer: as for `averaged`.
        batches: a few batches of training data. Each rank's statistics come from its own, except in SyncBatchNorm.
        forward: runs the model on one batch. By default a mapping gives keyword arguments, and a tuple or a list
            gives its first item.
    """
    layers = _gathering_layers(model)
    with averaged(optimizer), ExitStack() as restore:
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        kept = {
            layer: {name: buffer.clone() for name, buffer in layer.named_buffers(recurse=False)} for layer in layers
        }
        for layer in layers:
            restore.callback(_put_back, layer, kept[layer])
            restore.callback(setattr, layer, "momentum", layer.momentum)
        if layers:
            _recompute(model, layers, batches, forward or (lambda batch: _call(model, batch)))
        for layer in layers:
            if not layer.num_batches_tracked:  # the batches never reached it
                _put_back(layer, kept[layer])
        model.eval()
        yield


def _gathering_layers(model: torch.nn.Module) -> list[_BatchNorm]:
    """Return the layers whose statistics training gathers.

    With the whole model in eval mode, none can be told frozen.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]
    # Leaves only: a wrapper such as DDP stays in training mode when eval() is called on the model inside it.
    training = any(module.training for module in model.modules() if not list(module.children()))
    return [layer for layer in layers if layer.training or not training]


@torch.no_grad()
def _recompute(
    model: torch.nn.Module, layers: list[_BatchNorm], batches: Iterable[Any], forward: Callable[[Any], Any]
) -> None:
    model.eval()  # without dropout, as in the evaluation that the statistics are for
    for layer in layers:
        layer.reset_running_stats()
        layer.training, layer.momentum = True, None  # None gives every batch the same weight
    on_accelerator = any(buffer.device.type != "cpu" for buffer in model.buffers())
    with torch.random.fork_rng([torch.accelerator.current_device_index()] if on_accelerator else []):
        for batch in batches:
            forward(batch)
    if not any(layer.num_batches_tracked for layer in layers):
        raise ValueError("no batch reached a BatchNorm layer; is `batches` empty, or an iterator that is used up?")


def _call(model: torch.nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    else:
        model(batch[0] if isinstance(batch, tuple | list) else batch)


@torch.no_grad()
def _put_back(layer: _BatchNorm, buffers: dict[str, torch.Tensor]) -> None:
    for name, kept in buffers.items():
        layer.get_buffer(name).copy_(kept)
