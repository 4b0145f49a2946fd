"""The contract and checkpoints on GPUs: `make test-gpu`. One rank runs over NCCL, and two do if each has a GPU."""

import pytest

from tests.checkpoint.runs import OPTIONS
from tests.checkpoint.test_resume import resumes_exactly
from tests.engines import Setup
from tests.ranks import DEVICE
from tests.test_contract import FP32_ACCUMULATION, OFFLOAD, OTHERS, SCHEDULE_FREE, on_ranks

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
        (setup, storage, 1 + (i + j) % 2)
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
    on_ranks(ranks(2), Setup("zero3", "bfloat16", clip=2.0), kind, OTHERS[kind])


@each_case
def test_checkpoints(ranks, tmp_path, setup, storage, size):
    modes = size == 1, storage != "lean"
    ranks(size).run(resumes_exactly, tmp_path, setup, storage=storage, modes=modes, whole=size == 2, **OPTIONS)
