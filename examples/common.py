"""The small model and the text that the examples share."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 30


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def sequences():
    """A file of torch's, byte by byte, in rows of 64."""
    text = torch.tensor(list(Path(torch.__file__).read_bytes()))
    return [{"input_ids": row, "labels": row} for row in text[: len(text) // 64 * 64].view(-1, 64)]


def batches(rank=0, ranks=1):
    """One rank's batch for each step."""
    return torch.utils.data.DataLoader(sequences()[rank::ranks][: 8 * STEPS], batch_size=8)
