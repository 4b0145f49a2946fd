"""Describing and building a causal language model from `transformers`."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import nn
from transformers import CONFIG_MAPPING, AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file

from sharded_sf.pretrain.config import ModelConfig, TrainConfig
from sharded_sf.pretrain.data import fingerprint
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import ConfigError

SMALL_LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.06,  # the usual 0.02 suits models ten times as wide
    "tie_word_embeddings": True,
}
_VOCABULARY_MULTIPLE = 64  # GPUs multiply such matrices much faster
# A recurrent layer carries its state across documents, and chunked attention counts its chunks from the row's start.
_MASKABLE_LAYERS = {"full_attention", "sliding_attention"}

# `transformers` builds no mask for an attention that it does not know. That is right for Llama, which is
# purely causal, and it spares a wait for the GPU in each forward pass, where the mask is inspected.
_MASKLESS_ATTENTION = "causal_sdpa"
AttentionInterface.register(_MASKLESS_ATTENTION, sdpa_attention_forward)


def describe_model(config: TrainConfig, tokenizer: Tokenizer) -> Any:
    """Return the model's `transformers` config, checked against the tokenizer and the context."""
    description = _read_description(config.model, tokenizer)
    if description.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ConfigError(f"{config.model.name} is not a causal language model")
    text = description.get_text_config()
    if text.vocab_size < tokenizer.size:
        raise ConfigError(
            f"the model has {text.vocab_size} tokens, and the tokenizer {tokenizer.name} {tokenizer.size}"
        )
    if config.model.pretrained and config.data.tokenizer is None and text.vocab_size > 2 * tokenizer.size:
        raise ConfigError(f"set data.tokenizer to the one that {config.model.name} was trained with")
    if config.context > (getattr(text, "max_position_embeddings", None) or config.context):
        raise ConfigError(
            f"context {config.context} is longer than the model's max_position_embeddings, "
            f"{text.max_position_embeddings}"
        )
    heads, shared = (getattr(text, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
        raise ConfigError(f"num_key_value_heads {shared} must divide num_attention_heads {heads}")
    if config.mask_documents:
        _prepare_for_masks(description)
    return description


def _prepare_for_masks(description: Any) -> None:
    """Refuse a model whose class shows that it cannot keep documents apart. The rest are tried once they are built."""
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(description)]
    layers = set(getattr(description.get_text_config(), "layer_types", None) or ())
    if layers - _MASKABLE_LAYERS or "position_ids" not in inspect.signature(kind.forward).parameters:
        raise ConfigError(f"{kind.__name__} cannot keep packed documents apart, so it would ignore mask_documents")
    if _attention(description):
        description._attn_implementation = "sdpa"


def _read_description(model: ModelConfig, tokenizer: Tokenizer) -> Any:
    name = model.name or "llama"
    is_type = model.name is None or (name in CONFIG_MAPPING and not model.pretrained)
    try:
        base = AutoConfig.for_model(name) if is_type else AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the model {name}: {error}") from None
    if unknown := [key for key in model.config if not hasattr(base, key)]:
        raise ConfigError(f"model.config.{unknown[0]} is no setting of {type(base).__name__}")

    settings: dict[str, Any] = {} if model.name else dict(SMALL_LLAMA)
    if not model.pretrained:
        settings["eos_token_id"] = tokenizer.end_of_text
        settings["bos_token_id"] = tokenizer.end_of_text
        settings["pad_token_id"] = None
    if is_type:
        settings["vocab_size"] = -(-tokenizer.size // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    settings |= model.config
    if "_attn_implementation" in settings:  # a config's constructor takes it only under this name
        settings["attn_implementation"] = settings.pop("_attn_implementation")
    try:
        if is_type:
            return AutoConfig.for_model(name, **settings)
        return AutoConfig.from_pretrained(name, **settings)
    except Exception as error:  # the configs' validators share no narrower class
        raise ConfigError(f"model.config does not suit {name}: {error}") from None


def build_model(model: ModelConfig, description: Any, *, weightless: bool = False) -> Any:
    """Build the model, with random or pretrained weights. Under ZeRO-3, `transformers` partitions it as it goes.

    `weightless` allocates nothing: random weights stay on the meta device, and pretrained ones stay
    mapped from their files, in the type that they have there.
    """
    if not model.pretrained:
        return model_on_meta(description) if weightless else _from_description(description)
    # With this setting, which Accelerate turns on for FSDP, only the first rank would get the weights.
    with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        try:
            return AutoModelForCausalLM.from_pretrained(
                model.name,
                config=description,
                dtype="auto" if weightless else torch.float32,
                **_attention(description),
            ).train()
        except OSError as error:
            raise ConfigError(f"cannot load the weights of {model.name}: {error}") from None


def model_on_meta(description: Any) -> Any:
    with torch.device("meta"):
        return _from_description(description)


def _from_description(description: Any) -> Any:
    return AutoModelForCausalLM.from_config(copy.deepcopy(description), dtype=torch.float32, **_attention(description))


def _attention(description: Any) -> dict[str, str]:
    is_plain = description.model_type == "llama" and description._attn_implementation is None
    return {"attn_implementation": _MASKLESS_ATTENTION} if is_plain else {}


def whole_shape(weight: torch.Tensor) -> tuple[int, ...]:
    """Return a parameter's whole shape. ZeRO-3 leaves a parameter empty, and keeps its shape beside it."""
    return tuple(getattr(weight, "ds_shape", weight.shape))


def blocks_of(model: Any) -> list[nn.Module]:
    """Return the repeated layers: the units of sharding and of compilation."""
    kinds = set(model._no_split_modules or ())
    return [module for module in model.modules() if kinds & {kind.__name__ for kind in type(module).__mro__}]


def apply_options(model: Any, options: ModelConfig) -> None:
    if options.activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    if options.compile:
        # The blocks share one compiled graph, and compiling in place keeps the parameters' names.
        norms = [module for module in model.base_model.children() if "Norm" in type(module).__name__]
        for module in [*blocks_of(model), *norms]:
            module.compile(dynamic=False)


def settings_of(description: Any) -> dict[str, Any]:
    incidental = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
    return {key: value for key, value in description.to_dict().items() if key not in incidental}


def identify_model(model: ModelConfig, description: Any) -> dict[str, Any]:
    """Return what makes this model another one: its settings and its first weights, but not where they lie."""
    weights = "random"
    if model.pretrained:
        folder = Path(cached_file(model.name, "config.json")).parent
        weights = fingerprint.of_files(sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin")))
    return {**settings_of(description), "initial weights": weights}
