"""Checks on a checkpoint that `resume_from` brings from another optimizer, or from outside the trainer."""

import json
from pathlib import Path
from typing import Any

from sharded_sf.checkpoint.conversion import obstacle_to_change
from sharded_sf.format.manifest import Manifest
from sharded_sf.format.model_folder import MODEL_CONFIG
from sharded_sf.format.reader import read_companions
from sharded_sf.optim.saved_state import saved_state_of
from sharded_sf.pretrain import changes
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import model_on_meta, settings_of

_AFRESH = (
    "To start from its weights alone, `sharded-sf export` it, and pass --model.name FOLDER --model.pretrained true"
)


def require_usable_state(path: Path, manifest: Manifest, optimizer: Any) -> None:
    if obstacle := obstacle_to_change(manifest, saved_state_of(optimizer).method):
        raise ConfigError(f"cannot go on from {path}, because {obstacle}. {_AFRESH}")


def require_same_settings(path: Path, manifest: Manifest, description: Any) -> None:
    """Refuse a checkpoint whose model has other settings.

    Weights of the right shapes still mean something else with other heads or another activation.
    """
    if MODEL_CONFIG not in manifest.companions:
        return
    saved = json.loads(read_companions(path, manifest)[MODEL_CONFIG])
    if saved.get("model_type") == description.model_type:
        saved = settings_of(type(description).from_dict(saved))
    live = settings_of(description)
    # The trainer takes the special tokens from its tokenizer, and draws no weights here.
    shared = [name for name in saved if name in live and not name.endswith(("_token_id", "initializer_range"))]
    if changed := changes.differences(*({name: side[name] for name in shared} for side in (saved, live))):
        raise ConfigError(
            f"the model is not the checkpoint's ({'; '.join(changed.values())}): pass --model.name {path}, "
            "or the folder that it came from"
        )


def require_same_shapes(path: Path, manifest: Manifest, description: Any) -> None:
    """Refuse a checkpoint whose tensors have other shapes. For a dry run. A real start leaves this to the load."""
    saved = {alias: info.shape for name, info in manifest.tensors.items() for alias in (name, *info.ties)}
    for name, weight in model_on_meta(description).named_parameters():
        if saved.get(name) != tuple(weight.shape):
            raise ConfigError(
                f"{name} is {tuple(weight.shape)} in the model, and {saved.get(name, 'absent')} in {path}"
            )
