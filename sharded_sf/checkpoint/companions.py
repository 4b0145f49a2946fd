"""The files that a save adds by itself, so that an export is a model or an adapter that Hugging Face loads."""

import copy

from sharded_sf.checkpoint.adapters import has_adapter, record_adapter
from sharded_sf.checkpoint.live import LiveRun
from sharded_sf.checkpoint.meta_model import unsharded_class


def model_companions(live: LiveRun) -> dict[str, bytes]:
    """Return a `transformers` model's configs as `save_pretrained` writes them, or the record of a `peft` adapter."""
    module, configs = live.engine.module, {}
    if has_adapter(module):
        return record_adapter(live).as_companion()
    for name in ("config", "generation_config"):
        if not hasattr(getattr(module, name, None), "to_json_string"):
            continue
        config = copy.deepcopy(getattr(module, name))
        if name == "config":
            config.architectures = [unsharded_class(module).__name__]
        configs[f"{name}.json"] = config.to_json_string().encode()
    return configs
