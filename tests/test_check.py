"""`sharded-sf check` passes on a sound job, and each of its checks can fail."""

import os
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded_sf.check import checklist, kernels, network, training
from sharded_sf.checkpoint import load
from sharded_sf.cli import main
from sharded_sf.kernels import batch, cpu, trial
from sharded_sf.optim.modes import Modes
from sharded_sf.rules.points import Point
from tests.pretrain.support import ENGINES


def failures_under(engine, folder, fault=None):
    """Run on each rank of a pool. The kernels' checks take the longest, so they run only where they are the point."""
    with (
        mock.patch.dict(os.environ, ENGINES[engine]),
        mock.patch.dict(kernels.OPTIMIZERS, clear=True),
        mock.patch.object(network, "SLOW", 50),  # the tests' ranks share their cores
        fault() if fault else mock.patch.dict({}),
    ):
        findings = checklist.run_checks(folder / str(dist.get_rank()) if fault is own_folders else folder, 300)
    assert len(findings) == 8
    return {finding.name: finding.detail for finding in findings if not finding.passed}


def test_one_process_passes_and_leaves_the_folder_as_it_was(tmp_path, capsys):
    (tmp_path / "mine").write_text("kept")
    assert main(["check", "--output_dir", str(tmp_path)]) == 0
    table = capsys.readouterr().out
    assert f"torch {torch.__version__}" in table and table.count("over fused AdamW") == len(kernels.OPTIMIZERS)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_failure_gives_status_1_and_a_remedy(tmp_path, capsys):
    (tmp_path / "file").touch()
    with mock.patch.dict(kernels.OPTIMIZERS, clear=True), mock.patch.object(training, "OPTIMIZERS", ()):
        assert main(["check", "--output_dir", str(tmp_path / "file")]) == 1
    assert "FAIL  shared folder" in (table := capsys.readouterr().out) and "Remedy: Put --output_dir" in table


@pytest.mark.parametrize("engine", ["ddp-bf16", "fsdp2-bf16", "zero1-bf16", "zero3-offload"])
def test_a_sound_job_passes(ranks, engine, tmp_path):
    assert ranks(2).run(failures_under, engine, tmp_path) == [{}] * 2


def on_last_rank(patch):
    return patch if dist.get_rank() == dist.get_world_size() - 1 else mock.patch.dict({})


def after_all_reduce(spoil, numel):
    def spoilt(tensor, all_reduce=dist.all_reduce, **options):
        work = all_reduce(tensor, **options)
        if tensor.numel() == numel:
            spoil(tensor)
        return work

    return on_last_rank(mock.patch.object(network, "dist", mock.Mock(wraps=dist, all_reduce=spoilt)))


def a_rank_is_not_counted():
    return after_all_reduce(lambda tensor: tensor.sub_(1), numel=1)


def a_bit_flips():
    return after_all_reduce(lambda tensor: tensor[5:6].add_(1), numel=network._MESSAGE_ELEMENTS["cpu"])


def a_slow_device():
    return on_last_rank(mock.patch.object(network, "_arithmetic_seconds", lambda: 60.0))


def own_folders():
    return mock.patch.dict({})


def evaluation_at_y():
    wanted = Modes.wanted_in_pass
    return mock.patch.object(Modes, "wanted_in_pass", lambda *args, **kwargs: wanted(*args, **kwargs) and Point.Y)


def a_load_that_copies_nothing():
    return mock.patch.object(load, "_copy", lambda *_, **__: None)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (a_rank_is_not_counted, {"ranks meet": "on rank 1: gloo reaches 1 of the 2"}),
        (a_bit_flips, {"all-reduce": "on rank 1: 1 of"}),
        (a_slow_device, {"slowest rank": "rank 1 (on "}),
        (own_folders, {"shared folder": "rank 1 does not see", "RefinedSFAdamW resumes": "shared file system"}),
        (evaluation_at_y, {"RefinedSFAdamW shows x": "does not see x"}),
        (a_load_that_copies_nothing, {"RefinedSFAdamW resumes": "x has changed"}),
    ],
)
def test_a_fault_fails_its_check_and_no_other(ranks, fault, expected, tmp_path):
    expected |= {name.replace("AdamW", "Muon"): words for name, words in expected.items()}
    failures, on_the_other_rank = ranks(2).run(failures_under, "fsdp2", tmp_path, fault)
    assert failures == on_the_other_rank and failures.keys() == expected.keys()
    assert all(expected[name] in failures[name] for name in expected), failures


def pace_with_a_slow_link():
    def slow_send(*arguments):
        time.sleep(0.3)
        dist.send(*arguments)

    with (
        on_last_rank(mock.patch.object(network, "dist", mock.Mock(wraps=dist, send=slow_send))),
        mock.patch.object(network, "_arithmetic_seconds", lambda: 1.0),
        pytest.raises(network.CheckFailed) as failure,
    ):
        network.check_pace()
    return str(failure.value)


def test_a_slow_link_names_its_rank_and_not_the_neighbour(ranks):
    for message in ranks(3).run(pace_with_a_slow_link):
        assert message.startswith("rank 2 (on ") and message.endswith("for transfers")


@pytest.mark.parametrize("name", kernels.OPTIMIZERS)
def test_a_kernel_that_does_nothing_fails(name):
    with mock.patch.object(cpu, "launch"), pytest.raises(kernels.CheckFailed, match="steps are off"):
        kernels.check_optimizer(name)


def test_a_kernel_that_has_given_way_to_plain_torch_fails():
    with mock.patch.dict(trial.verdicts, some="cannot be built"), pytest.raises(kernels.CheckFailed, match="be built"):
        kernels.check_optimizer("StableAdamW")
    with mock.patch.object(batch, "backend", lambda _: None), pytest.raises(kernels.CheckFailed, match="numba cannot"):
        kernels.check_optimizer("StableAdamW")


ENDING_EARLY = """
import signal, sys, time
from sharded_sf.check import checklist, kernels, main, training

kernels.OPTIMIZERS.clear()
training.ShortRun.check_evaluation = lambda _: {}
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(("ending", "status"), [("time.sleep(600)", 1), ("signal.raise_signal(signal.SIGTERM)", 143)])
def test_a_check_that_ends_early_leaves_no_folder(ending, status, tmp_path):
    options = ["--output_dir", tmp_path, "--timeout_seconds", "2"]
    result = subprocess.run([sys.executable, "-c", ENDING_EARLY.format(ending), *options], capture_output=True)
    assert result.returncode == status and not any(tmp_path.iterdir())
    assert (b"raise --timeout_seconds" in result.stdout) == (status == 1)
