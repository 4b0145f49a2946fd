"""A folder with the model and the optimizer in separate files, as Trainer and Accelerate save; or a model alone."""

import logging
from pathlib import Path
from typing import Any

from sharded_sf.checkpoint.importers.adapter import StoredAdapter, find_adapter
from sharded_sf.checkpoint.importers.pickles import TorchFiles
from sharded_sf.checkpoint.importers.run import ImportedRun, StoredModel, own_names
from sharded_sf.checkpoint.importers.state_dicts import (
    MODEL_KEYS,
    has_optimizer,
    model_tensors,
    recorded_names,
    run_from,
)
from sharded_sf.checkpoint.importers.weight_files import read_weight_files
from sharded_sf.format.convert import CheckpointContents
from sharded_sf.format.errors import CheckpointError, naming_errors, some_of
from sharded_sf.format.manifest import Manifest, TensorInfo
from sharded_sf.format.model_folder import refuse_quantized, transformers_config, weight_files


def read_folder(folder: Path, names: list[str] | None) -> ImportedRun:
    """Read the run in a folder. If that holds a model and no optimizer, the run has no groups."""
    files, model_paths = TorchFiles(), weight_files(folder)
    others = (path for path in sorted(folder.iterdir()) if path.suffix in (".pt", ".pth", ".bin"))
    tree = {path.stem: files.load(path) for path in others if not _is_pretrained_weights(path)}
    files.check()
    if not tree.keys().isdisjoint(MODEL_KEYS):
        return run_from(tree, folder, names)
    if not model_paths:
        adapter = find_adapter(folder)
        return _run_of_adapter(folder, tree, adapter, names) if adapter else run_from(tree, folder, names)
    if has_optimizer(tree):
        return run_from(tree, folder, names, _read_model(folder, model_paths, from_a_run=True))
    if unread := sorted(path.name for path in folder.glob("*optim*")):
        raise CheckpointError(f"{folder}: found no optimizer's state dict in {some_of(unread)}")
    if names:
        raise CheckpointError(f"{folder}: the optimizer's parameters were named, but there is no optimizer's state")
    tensors = model_tensors(_read_model(folder, model_paths, from_a_run=False))
    logging.getLogger(__name__).warning("%s has no optimizer state, so the weights alone are imported", folder)
    return ImportedRun(tensors, groups=[])


def weights_alone(run: ImportedRun) -> CheckpointContents:
    """Describe a run that has not begun: the optimizer that loads it starts afresh, with its own hyperparameters."""
    tensors = {
        name: TensorInfo(tensor.kind, tensor.weight.shape, tensor.dtype, {"weight": tensor.dtype}, tensor.ties)
        for name, tensor in run.tensors.items()
    }
    manifest = Manifest(optimizer="RefinedSFAdamW", storage="full", groups=[], tensors=tensors)
    return CheckpointContents(manifest, lambda slot, piece: run.tensors[piece.name].weight.read(piece), {})


def _is_pretrained_weights(path: Path) -> bool:
    return path.suffix == ".bin" and path.stem.partition("-")[0] in ("pytorch_model", "adapter_model")


def _read_model(folder: Path, paths: list[Path], *, from_a_run: bool) -> StoredModel:
    stored = read_weight_files(paths)
    if config := transformers_config(folder):
        from sharded_sf.checkpoint.importers.pretrained_model import with_live_names

        with naming_errors(folder):
            refuse_quantized(config)
            bare = {name: stored[saved_name] for saved_name, name in own_names(stored).items()}
            if model := with_live_names(folder, config, bare, from_a_run=from_a_run):
                return model
    return StoredModel(stored, in_order=[path.suffix for path in paths] == [".bin"])


def _run_of_adapter(folder: Path, tree: dict[str, Any], adapter: StoredAdapter, names: list[str] | None) -> ImportedRun:
    if not has_optimizer(tree):
        raise CheckpointError(f"{folder} is a peft adapter with no optimizer state; load_weights takes it as it is")
    with naming_errors(folder):
        trained = own_names(names or recorded_names(tree) or ()).values()
    run = run_from(tree, folder, names, StoredModel(adapter.under(trained), in_order=False))
    adapter.add_to(run)
    return run
