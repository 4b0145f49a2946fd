"""The files of a model or an adapter as Hugging Face's libraries save them."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sharded_sf.format.errors import CheckpointError, expect, naming_errors
from sharded_sf.format.layouts import MODEL_FILE, MODEL_INDEX
from sharded_sf.format.manifest import expect_file_name, open_regular, parse_json

MODEL_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# In the order in which `from_pretrained` looks for them.
MODEL_WEIGHTS = (MODEL_FILE, MODEL_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def read_json(path: Path) -> dict[str, Any]:
    with naming_errors(path), open_regular(path) as file:
        return parse_json(file.read(), "the file")


def weight_files(folder: Path, candidates: tuple[str, ...] = MODEL_WEIGHTS) -> list[Path]:
    """Find the files that `from_pretrained` would read: the first candidate that exists, or those that it indexes."""
    found = next((folder / name for name in candidates if (folder / name).exists()), None)
    if found is None or found.suffix != ".json":
        return [found] if found else []
    weight_map = read_json(found).get("weight_map")
    with naming_errors(found):
        return sorted({folder / expect_file_name(name) for name in expect(weight_map, dict, "weight_map").values()})


def transformers_config(folder: Path) -> dict[str, Any] | None:
    """Read the folder's config.json, if it is that of a `transformers` model and that library is installed."""
    config = read_json(folder / MODEL_CONFIG) if (folder / MODEL_CONFIG).is_file() else {}
    return config if "model_type" in config and find_spec("transformers") else None


def refuse_quantized(config: dict[str, Any]) -> None:
    """Raise if the model's weights are quantized.

    Quantized values mean nothing without their scales, which would be left out as unused.
    """
    if config.get("quantization_config"):
        raise CheckpointError("the model is quantized; dequantize it with transformers, and save it again")
