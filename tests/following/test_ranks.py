"""Looks under engines whose ranks must switch together."""

import copy
import logging
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch.distributed as dist

import sharded_sf
from sharded_sf.engines import meeting
from tests.engines import Setup, ready_deepspeed, slopes
from tests.test_contract import FP32_ACCUMULATION, assert_same
from tests.test_deepspeed import trained, x_of

TOGETHER = [Setup("zero2"), Setup("zero3"), Setup("fsdp1")]


def looks_alone(setup):
    run, twin = trained(setup, attach=False), trained(setup)
    with (
        patch.object(meeting, "PATIENCE", timedelta(seconds=0.1)),
        patch.object(logging.getLogger(meeting.__name__), "warning") as warning,
    ):
        if dist.get_rank() == 0:
            with (
                patch.object(meeting, "default_timeout", lambda: timedelta(seconds=0.3)),
                pytest.raises(TimeoutError, match=r"1 of 2 have come.*sharded_sf\.averaged"),
            ):
                run.model.state_dict()
            assert warning.call_count == 1
        dist.barrier()
        time.sleep(0.3 * dist.get_rank())  # late, but not too late
        assert_same(run.validate(), x_of(twin))
    for one in run, twin:
        one.step(5)
    assert_same(run.seen(), twin.seen())


@pytest.mark.parametrize("setup", TOGETHER, ids=str)
def test_a_rank_that_looks_alone_says_why_and_raises(ranks, setup):
    ranks(2).run(looks_alone, setup)


def test_it_waits_as_long_as_the_process_group(ranks):
    assert ranks(2).run(timeout_of_the_world) == [timedelta(seconds=300)] * 2


def timeout_of_the_world():
    return meeting.default_timeout()


def raises_inside_averaged(setup):
    run, twin = trained(setup, attach=False), trained(setup)
    no_collective = patch.object(meeting, "_keys", side_effect=AssertionError("an exception began a switch"))
    with pytest.raises(KeyError), sharded_sf.averaged(run.optimizer):
        no_collective.start()
        raise KeyError
    no_collective.stop()
    for one in run, twin:
        one.step(5)
    assert_same(run.seen(), twin.seen())

    with sharded_sf.averaged(run.optimizer):
        loss = run.model(slopes(6))
        run.model.backward(loss) if setup.deepspeed else loss.backward()
    with pytest.raises(RuntimeError, match="taken while the weights showed x"):
        (run.model if setup.deepspeed else run.optimizer).step()


@pytest.mark.parametrize("setup", [*TOGETHER, Setup("fsdp2"), Setup("zero0", "bfloat16")], ids=str)
def test_an_exception_leaves_the_way_back_to_the_next_pass(ranks, setup):
    ranks(2).run(raises_inside_averaged, setup)


def stops_early(setup, storage, folder):
    run = trained(setup, storage=storage, attach=False)

    def gathered():
        return ready_deepspeed().zero.GatheredParameters(list(run.module.parameters()), modifier_rank=0)

    with gathered():
        best = copy.deepcopy(run.module.state_dict())
    assert_same({name: best[name] for name in run.seen()}, run.validate())
    for step in 5, 6:
        run.step(step)
    with gathered():
        run.module.load_state_dict(best)
    sharded_sf.save_checkpoint(folder / "run", run.model, run.optimizer)
    run.bare.train()
    return best, run.validate()


@pytest.mark.parametrize(
    ("setup", "storage"),
    [
        (Setup("ddp"), "full"),
        (Setup("zero0", "bfloat16"), "lean"),
        (Setup("zero1", "bfloat16", config=FP32_ACCUMULATION), "compact"),
        (Setup("zero2"), "full"),
        (Setup("zero3", "bfloat16"), "full"),
    ],
    ids=str,
)
def test_what_is_loaded_becomes_x(ranks, tmp_path, setup, storage):
    from safetensors.torch import load_file

    best, validated = ranks(2).run(stops_early, setup, storage, tmp_path)[0]
    sharded_sf.export_model(tmp_path / "run", tmp_path / "model", dtype=setup.dtype)
    exported = load_file(tmp_path / "model/model.safetensors")
    for weights in validated, {name: exported[name] for name in validated}:
        assert_same(weights, {name: best[name] for name in weights})
