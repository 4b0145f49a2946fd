"""Who orthogonalises what, and with how much memory."""

import random
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import sharded_sf
from sharded_sf.optim.entries import local
from sharded_sf.optim.matrices import plan, polar
from sharded_sf.optim.matrices.roles import MatrixStack
from tests.engines import Setup, start


@pytest.mark.parametrize("seed", range(20))
def test_each_matrix_has_one_owner_and_the_work_is_even(seed):
    rng = random.Random(seed)
    shapes = [MatrixStack(rng.choice([1, 1, 7]), rng.randrange(2, 3000), rng.randrange(2, 3000)) for _ in range(4)]
    stacks, owners = {f"w{number}": rng.choice(shapes) for number in range(rng.randrange(1, 60))}, rng.randrange(1, 12)
    rounds = plan.plan_rounds(stacks, owners)
    jobs = [[job for jobs in rounds for job in jobs[owner]] for owner in range(owners)]
    matrices = Counter((job.name, job.first + i) for own in jobs for job in own for i in range(job.stack.depth))
    assert matrices == Counter((name, i) for name, stack in stacks.items() for i in range(stack.depth))
    loads = [sum(job.cost for job in own) for own in jobs]
    assert max(loads) - min(loads) <= max(job.cost for own in jobs for job in own)
    assert all(len(own) == 1 or sum(job.numel for job in own) <= plan.BUCKET for jobs in rounds for own in jobs)


def counts_work(setup):
    run = start(setup, "RefinedSFMuon")
    with patch.object(polar, "orthogonalise_", wraps=polar.orthogonalise_) as spy:
        run.step(1)
    held = sum(local(state["m"]).numel() for state in run.bare.state.values() if state["m"] is not None)
    return sum(len(call.args[0]) for call in spy.call_args_list), held


@pytest.mark.parametrize(
    ("engine", "size", "replicas"),
    [("ddp", 3, 3), ("zero0", 2, 2), ("zero2", 3, 1), ("zero3", 2, 1), ("hsdp", 4, 2), ("hsdp1", 4, 2)],
)
def test_each_matrix_is_orthogonalised_once_over_all_ranks(ranks, engine, size, replicas):
    counts, held = zip(*ranks(size).run(counts_work, Setup(engine)), strict=True)
    assert sum(counts) == 1 + 7 + 1 and min(counts) > 0
    assert sum(held) == replicas * (13 + 1 + 7 + 3), "only the vectors have inner momentum, even in a flat partition"


def test_ranks_that_train_models_of_their_own_share_no_work(ranks):
    assert [count for count, _ in ranks(2).run(counts_work, Setup("none"))] == [9, 9]


def test_temporaries_are_bounded_by_the_bucket():
    def peak(layers):
        weights = [torch.nn.Parameter(torch.ones(64, 128)) for _ in range(layers)]
        optimizer = sharded_sf.RefinedSFMuon(weights)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        with patch.object(plan, "BUCKET", 4 * 64 * 128):
            optimizer.step()
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
                optimizer.step()
        events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()

    assert peak(40) < 1.1 * peak(8)
