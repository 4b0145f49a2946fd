"""The adapter of a running `peft` model: which tensors are in it, and how its files name them."""

import json
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from sharded_sf.checkpoint.live import LiveRun
from sharded_sf.checkpoint.meta_model import meta_copy
from sharded_sf.format.adapter import PEFT_PREFIX, AdapterRecord, record_without_base
from sharded_sf.format.errors import CheckpointError, naming_errors, some_of
from sharded_sf.format.manifest import Manifest, StrPath
from sharded_sf.format.model_folder import ADAPTER_CONFIG

# Ways to initialise LoRA. The first leave the base weights alone; the second change them, and do so again on a load.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_REPEATABLE_STARTS = ("pissa", "olora")
# Settings that do not change what given weights compute, or that show in the tensors' names.
_INCIDENTAL_SETTINGS = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save", "target_modules"),
    *("eva_config", "fan_in_fan_out", "init_weights", "lora_dropout", "module_dropout", "rank_dropout"),
)


def has_adapter(module: torch.nn.Module) -> bool:
    """Tell whether this is a `PeftModel`, or a `transformers` model that was given an adapter in place."""
    if "peft" not in sys.modules or not getattr(module, "peft_config", None):
        return False
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    has_layers = any(isinstance(layer, BaseTunerLayer) for layer in module.modules())
    return isinstance(module, PeftModel) or (has_layers and hasattr(module, "save_pretrained"))


def record_adapter(live: LiveRun) -> AdapterRecord:
    """Describe the active adapter as `save_pretrained` would write it, or note why that cannot be done."""
    try:
        model, adapter = _model_and_adapter(live)
        config = _config_as_saved(model, adapter)
        if (start := config.get("init_lora_weights", True)) not in (*_PLAIN_STARTS, *_REPEATABLE_STARTS):
            raise CheckpointError(f"init_lora_weights={start!r} may have changed the base weights")
        return AdapterRecord(config, _names_by_key(model, adapter, embeddings="auto"))
    except Exception as error:  # the checkpoint resumes without the record, so nothing here may cost a save
        return AdapterRecord(obstacle=str(error) if isinstance(error, CheckpointError) else repr(error))


def adapter_as_loaded(
    live: LiveRun, config: dict[str, Any], tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Give the tensors of an adapter's file the model's names, as `peft` does to load them into the active adapter."""
    model, adapter = _model_and_adapter(live)
    from peft import set_peft_model_state_dict

    _check_settings(config, _config_as_saved(model, adapter))
    loaded: dict[str, torch.Tensor] = {}

    def intercept(module: torch.nn.Module, state_dict: dict[str, torch.Tensor], *others: Any) -> None:
        loaded.update(state_dict)
        state_dict.clear()

    model.register_load_state_dict_pre_hook(intercept)
    try:
        set_peft_model_state_dict(model, dict(tensors), adapter)
    except KeyError as error:
        raise CheckpointError(f"the adapter lacks {error.args[0]}") from None
    return loaded


def leave_base_weights(live: LiveRun, given: Collection[str]) -> None:
    """Take the frozen base weights that are not `given` out of a load, so that the model keeps its own."""
    model, adapter = _model_and_adapter(live)
    own = model.state_dict(keep_vars=True)
    needed = {*given, *_names_by_key(model, adapter, embeddings=False).values()}
    for name, ties in list(live.ties.items()):
        if name in own and not own[name].requires_grad and needed.isdisjoint([name, *ties]):
            del live.held[name], live.ties[name]
    live.shards = [shard for shard in live.shards if all(span.piece.name in live.held for span in shard.spans)]


def narrow_to_saved(live: LiveRun, path: StrPath, manifest: Manifest) -> None:
    """Leave the model its base weights if the checkpoint holds an adapter alone, as one imported from Trainer does."""
    if record := record_without_base(Path(path), manifest):
        with naming_errors(path):
            _check_settings(record.config, _config_as_saved(*_model_and_adapter(live)))
            leave_base_weights(live, [alias for name, info in manifest.tensors.items() for alias in (name, *info.ties)])


def _model_and_adapter(live: LiveRun) -> tuple[Any, str]:
    """Return a copy of the model for `peft` to examine, and the name of its active adapter."""
    if not has_adapter(live.engine.module):
        raise CheckpointError("it holds a peft adapter alone, but the model has none; call get_peft_model first")
    model: Any = meta_copy(live)
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise CheckpointError(f"the adapters {some_of(active)} are active together, and a folder holds only one")
    config = model.peft_config[active[0]]
    if config.is_prompt_learning:
        raise CheckpointError(f"{config.peft_type.value} saves what its prompt encoder computes, not its weights")
    return model, active[0]


def _names_by_key(model: Any, adapter: str, embeddings: bool | str) -> dict[str, str]:
    """Let `peft` pick and rename the model's tensors, and recognise each by its identity."""
    from peft import PeftModel, get_peft_model_state_dict

    own = model.state_dict(keep_vars=True)
    name_of = {id(tensor): name for name, tensor in own.items()}
    saved = get_peft_model_state_dict(model, dict(own), adapter, save_embedding_layers=embeddings)  # type: ignore[arg-type]
    if computed := [key for key, tensor in saved.items() if id(tensor) not in name_of]:
        raise CheckpointError(f"peft computes {some_of(computed)} when it saves")
    prefix = "" if isinstance(model, PeftModel) else PEFT_PREFIX
    return {prefix + key: name_of[id(tensor)] for key, tensor in saved.items()}


def _config_as_saved(model: Any, adapter: str) -> dict[str, Any]:
    config = model.peft_config[adapter]
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    with tempfile.TemporaryDirectory() as folder:  # peft turns a config into JSON only in a file
        config.save_pretrained(folder)
        saved = json.loads((Path(folder) / ADAPTER_CONFIG).read_bytes())
    saved["inference_mode"] = True
    saved["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    if config.task_type is None:  # AutoPeftModel then needs the class
        saved["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return saved


def _check_settings(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Refuse an adapter that was saved with other settings.

    The same weights compute something else with another `lora_alpha`, for example.
    """
    differences = []
    for key in sorted((saved.keys() & own.keys()).difference(_INCIDENTAL_SETTINGS)):
        both_plain = key == "init_lora_weights" and saved[key] in _PLAIN_STARTS and own[key] in _PLAIN_STARTS
        if _in_any_order(saved[key]) != _in_any_order(own[key]) and not both_plain:
            differences.append(f"{key} is {saved[key]!r} in {ADAPTER_CONFIG} but {own[key]!r} in the model")
    if differences:
        raise CheckpointError(f"{some_of(differences)}; make the model's adapter from that config")


def _in_any_order(value: Any) -> Any:
    """Make lists of names comparable whatever their order, because `peft` writes a set as a list."""
    is_names = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return set(value) if is_names else value
