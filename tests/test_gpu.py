"""The contract, checkpoints and the trainer on GPUs: `make test-gpu`.

Several ranks run over NCCL with a GPU each. With only one GPU, two gloo ranks share it.
"""

import pytest
import torch

from sharded_sf.cli import main
from tests.checkpoint.runs import OPTIONS
from tests.checkpoint.test_resume import resumes_exactly
from tests.engines import Setup
from tests.pretrain.support import metrics_of, tiny_config
from tests.pretrain.test_loss import trained_in_chunks
from tests.ranks import DEVICE
from tests.test_check import failures_under
from tests.test_contract import FP32_ACCUMULATION, OFFLOAD, OTHERS, SCHEDULE_FREE, on_ranks

SEVERAL = max(2, torch.cuda.device_count())

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

SETUPS = [
    Setup("ddp", clip=2.0, accumulation=2),
    Setup("ddp", "bfloat16"),
    Setup("fsdp1", clip=2.0),
    Setup("fsdp2", clip=2.0),
    Setup("fsdp2", "bfloat16"),
    Setup("fsdp2-offload"),
    Setup("zero0", "float16", clip=2.0),
    Setup("zero1", "bfloat16", config=FP32_ACCUMULATION),
    Setup("zero2", "bfloat16", clip=2.0, accumulation=2),
    Setup("zero2", "float16", zero=OFFLOAD),
    Setup("zero3", "bfloat16", clip=2.0, zero={"sub_group_size": 20}),
    Setup("zero3", "bfloat16", zero=OFFLOAD),
]
each_case = pytest.mark.parametrize(
    ("setup", "storage", "size"),
    [
        (setup, storage, (1, SEVERAL)[(i + j) % 2])
        for i, setup in enumerate(SETUPS)
        for j, storage in enumerate(("full", "lean", "compact"))
    ],
    ids=str,
)


@each_case
def test_contract(ranks, setup, storage, size):
    on_ranks(ranks(size), setup, "RefinedSFAdamW", {**SCHEDULE_FREE, "storage": storage})


@pytest.mark.parametrize("kind", OTHERS)
def test_other_rules(ranks, kind):
    on_ranks(ranks(SEVERAL), Setup("zero3", "bfloat16", clip=2.0), kind, OTHERS[kind])


@each_case
def test_checkpoints(ranks, tmp_path, setup, storage, size):
    modes = size == 1, storage != "lean"
    ranks(size).run(resumes_exactly, tmp_path, setup, storage=storage, modes=modes, whole=size > 1, **OPTIONS)


def test_the_check_passes_on_one_gpu(tmp_path):
    assert main(["check", "--output_dir", str(tmp_path)]) == 0


@pytest.mark.parametrize("engine", ["fsdp2-bf16", "zero3-bf16"])
def test_the_check_passes_on_all_ranks(ranks, engine, tmp_path):
    assert ranks(SEVERAL).run(failures_under, engine, tmp_path) == [{}] * SEVERAL


@pytest.mark.parametrize(
    ("engine", "optimizer", "compiled"),
    [
        ("ddp-bf16", "RefinedSFMuon", True),
        ("fsdp2-bf16", "RefinedSFAdamW", True),
        ("zero2-bf16", "RefinedSFMuon", False),
    ],
)
def test_a_short_pretraining_learns_and_resumes(ranks, engine, optimizer, compiled, tmp_path):
    options = {"optimizer.name": optimizer, "model.compile": compiled, "batch_tokens": 6 * 16 * SEVERAL}
    for steps in 20, 40:
        config = tiny_config(tmp_path, **options, steps=steps, validate_every=10, save_every=20)
        ranks(SEVERAL).run(trained_in_chunks, engine, config)
    losses = [record["val_loss"] for record in metrics_of(tmp_path) if "val_loss" in record]
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.1
