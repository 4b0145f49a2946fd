"""Tokens a second, model FLOPs utilisation and peak memory."""

import math
import resource
import sys
from typing import Any

import torch

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.model import whole_shape
from sharded_sf.pretrain.outcome import DeviceTimestamp

# Dense bf16. The first that is part of the device's name applies.
_PEAK_TFLOPS = {
    "H100 PCIe": 756.0,
    "H100 NVL": 835.0,
    "H200 NVL": 835.0,
    "H100": 989.0,
    "H200": 989.0,
    "GB200": 2500.0,
    "B200": 2250.0,
    "A100": 312.0,
    "L40S": 362.0,
}


def flops_per_token(model: Any, context: int) -> int:
    """6 for each weight of a matrix product, plus attention without the causal saving, as in the PaLM paper."""
    text = model.config.get_text_config()
    looked_up = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    looked_up.discard(id(getattr(model.get_output_embeddings(), "weight", None)))
    multiplied = sum(math.prod(whole_shape(weight)) for weight in model.parameters() if id(weight) not in looked_up)
    attends = all(hasattr(text, name) for name in ("num_attention_heads", "num_hidden_layers", "hidden_size"))
    return 6 * multiplied + (12 * text.num_hidden_layers * text.hidden_size * context if attends else 0)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held on its device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Speedometer:
    def __init__(self, config: TrainConfig, model: Any, device: torch.device) -> None:
        self._device = device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        tflops = config.peak_tflops or next((peak for key, peak in _PEAK_TFLOPS.items() if key in name), None)
        self._peak_rate = tflops and tflops * 1e12 * cluster.size() / flops_per_token(model, config.context)
        self.restart()

    def restart(self) -> None:
        self._since = DeviceTimestamp(self._device)

    def read(self, tokens: int, finished: DeviceTimestamp) -> dict[str, float | None]:
        """Return the figures of a step, with all that happened since the one before."""
        rate = tokens / finished.seconds_since(self._since)
        self._since = finished
        return {
            "tokens_per_second": rate,
            "mfu": self._peak_rate and rate / self._peak_rate,
            "peak_memory_gib": peak_memory(self._device) / 2**30,
        }
