"""A tiny language model with tied embeddings, its data, and its training by the float64 equations."""

import contextlib
import functools
import os
from unittest.mock import patch

import torch
from accelerate import DistributedType, PartialState
from safetensors.torch import load_file
from torch.distributed.fsdp import _optim_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.engines import ready_deepspeed
from tests.ranks import reset_accelerate
from tests.reference import ScheduleFree

BATCH = 4  # sequences in a step, over all ranks and micro-batches
# x lags far behind y from the second step on, and ε keeps rounding in the smallest gradients from growing.
OPTIONS = {"betas": (0.5, 0.99), "decoupling_c": 1.0, "eps": 1e-4}


def tiny_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=31, tie_word_embeddings=True, use_cache=False, **sizes))


def sequences(count, seed=0):
    tokens = torch.randint(0, 31, (count, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def batch(step):
    """Step 1 has the first sequences."""
    return torch.stack([row["input_ids"] for row in sequences(BATCH * step)[-BATCH:]])


@functools.cache
def reference(rates, weight_decay=0.0, decay_all=False, clip=1.0, **options):
    """x and y after each step, by name. Step t has the rate `rates[t - 1]`."""
    model = tiny_model().double()
    points = {name: ScheduleFree(weight) for name, weight in model.named_parameters()}
    history = {}
    for step, rate in enumerate(rates, 1):
        model.zero_grad()
        model(batch(step), labels=batch(step)).loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for name, weight in model.named_parameters():
            decay = weight_decay if decay_all or "norm" not in name else 0.0
            points[name].step(weight.grad, lr=rate, weight_decay=decay, **OPTIONS | options)
            weight.data = points[name].y
        history[step] = {point: {name: getattr(points[name], point) for name in points} for point in "xy"}
    return history


def loss_at(weights, rows):
    model = tiny_model().double()
    model.load_state_dict(weights, strict=False)
    tokens = torch.stack([row["input_ids"] for row in rows])
    return model(tokens, labels=tokens).loss.item()


def distance(weights, others):
    return max((weights[name].double() - other).abs().max().item() for name, other in others.items())


def assert_is_x(weights, points, storage="full"):
    slack = 3e-4 if storage == "compact" else 2e-5  # compact keeps v in 8 bits of precision
    assert distance(points["y"], points["x"]) > 4 * slack, "x and y must be told apart"
    assert distance(weights, points["x"]) < slack


def saved_weights(folder):
    return load_file(folder / "model.safetensors")


@contextlib.contextmanager
def fsdp1_gathering_on_a_cpu():
    """FSDP1 moves what it has gathered to the host, and then frees or reuses the buffer. On a CPU that made no copy."""
    unflatten = _optim_utils._unflatten_orig_param_states
    with (
        patch.object(FlatParamHandle, "to_cpu", lambda handle: contextlib.nullcontext()),
        patch.object(_optim_utils, "_unflatten_orig_param_states", lambda *args: unflatten(*args[:-1], False)),
    ):
        yield


@contextlib.contextmanager
def accelerate_state(route):
    """What `accelerate launch` sets up for "alone", "ddp", "zero..." or "fsdp...", on the CPU ranks of a pool."""
    reset_accelerate()
    if route.startswith("zero"):
        ready_deepspeed()
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
    else:
        state = PartialState(cpu=True)
        if route.startswith("fsdp"):  # Accelerate selects FSDP only for GPUs, so it is told that these are some
            state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
    try:
        with fsdp1_gathering_on_a_cpu():
            yield
    finally:
        reset_accelerate()
        unset_hf_deepspeed_config()
