"""A `transformers` model's stored tensors, under the names and in the order that the running model has them.

This is the one importer that loads torch and `transformers`, and it is imported only for such a model.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from sharded_sf.checkpoint import pretrained
from sharded_sf.checkpoint.importers.pickles import DiskTensor
from sharded_sf.checkpoint.importers.run import ScatteredTensor, StoredModel
from sharded_sf.checkpoint.live import dtype_name, to_numpy, to_torch
from sharded_sf.format.errors import CheckpointError, some_of
from sharded_sf.kernels.ranges import read_range


class _ConvertedTensor:
    """A converted tensor, to be read as one on disk is."""

    def __init__(self, converted: pretrained.DerivedTensor) -> None:
        self.shape, self.dtype, self._compute = converted.shape, dtype_name(converted.dtype), converted.compute

    def read(self, start: int, stop: int) -> np.ndarray:
        return to_numpy(read_range(self._compute(), start, stop))


def with_live_names(
    folder: Path, config: dict[str, Any], stored: dict[str, DiskTensor], *, from_a_run: bool
) -> StoredModel | None:
    """Convert the tensors as `from_pretrained` would. Return None if `transformers` does not have the model's class.

    A run's model may have had modules added or removed, so with `from_a_run` its tensors are taken as they come,
    and `load_checkpoint` judges them. Otherwise they must make up the model that the config describes.
    """
    if not (model_class := _model_class(config)):
        return None
    model = pretrained.model_described_in(folder, model_class)
    own = model.state_dict(keep_vars=True)

    def fetch(name: str) -> torch.Tensor:
        return to_torch(stored[name].read(0, stored[name].numel)).view(stored[name].shape)

    shapes = {name: torch.empty(t.shape, dtype=getattr(torch, t.dtype), device="meta") for name, t in stored.items()}
    sources, unused = pretrained.correspond(model, shapes, fetch)
    found = {
        name: ScatteredTensor.of(stored[source] if isinstance(source, str) else _ConvertedTensor(source))
        for name, source in sources.items()
    }
    found = _with_ties(found, own)
    tensors = {name: found[name] for name in own if name in found} | found
    if from_a_run:
        tensors |= {name: ScatteredTensor.of(stored[name]) for name in unused}
    else:
        _check_complete(tensors, own)
        pretrained.warn_of_unused(folder, model, unused)
    buffers = {name for name, tensor in own.items() if not isinstance(tensor, torch.nn.Parameter)}
    return StoredModel(tensors, in_order=tensors.keys() <= own.keys(), buffers=buffers)


def _model_class(config: dict[str, Any]) -> Any:
    """Return the class that the config names.

    Only a class of `transformers` itself is taken, so no code in the folder runs.
    """
    for name in config.get("architectures") or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return None


def _with_ties(found: dict[str, ScatteredTensor], own: dict[str, torch.Tensor]) -> dict[str, ScatteredTensor]:
    """Add the other names of tied weights, of which `save_pretrained` keeps only one."""
    aliases = defaultdict(list)
    for name, tensor in own.items():
        aliases[id(tensor)].append(name)
    return {alias: found[name] for name in found.keys() & own.keys() for alias in aliases[id(own[name])]} | found


def _check_complete(tensors: dict[str, ScatteredTensor], own: dict[str, torch.Tensor]) -> None:
    if missing := [name for name in own if name not in tensors]:
        raise CheckpointError(f"it lacks {some_of(missing)}, which from_pretrained would initialise at random")
    if other := [name for name, tensor in own.items() if tensors[name].shape != tuple(tensor.shape)]:
        raise CheckpointError(f"the shape of {some_of(other)} is not the one that config.json gives")
