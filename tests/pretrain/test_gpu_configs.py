"""What the configs for GPUs promise, as far as CPUs can show it."""

import json
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.commands import launch
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.errors import ConfigError, Interrupted
from sharded_sf.pretrain.loop import Observer
from tests.engines import ready_deepspeed
from tests.pretrain.support import ROOT, tiny_config, train_under
from tests.ranks import free_port

MICRO_BATCHES = 32
GPU_CONFIGS = sorted(path for path in ROOT.glob("configs/deepspeed/*.json") if not path.stem.startswith("cpu"))


def gradient_error(path):
    """One step of SGD from zero leaves minus the mean gradient in the master weights."""
    deepspeed, shipped = ready_deepspeed(), json.loads(path.read_text())
    zero = {name: value for name, value in shipped["zero_optimization"].items() if value != "auto"}
    config = {name: shipped[name] for name in shipped.keys() & {"communication_data_type", "data_types"}} | {
        "zero_optimization": zero | {"reduce_bucket_size": 5000},
        "bf16": {"enabled": True},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    model = torch.nn.Linear(1000, 1, bias=False)
    model.weight.data.zero_()
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    gradients = torch.randn(2, MICRO_BATCHES, 1, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    for gradient in gradients[dist.get_rank()]:
        engine.backward(engine(gradient).sum())
        engine.step()
    mean = gradients.double().mean((0, 1))
    return float((deepspeed.utils.safe_get_full_fp32_param(model.weight) + mean).norm() / mean.norm())


@pytest.mark.parametrize("path", GPU_CONFIGS, ids=lambda path: path.stem)
def test_zero_sums_bf16_gradients_in_fp32_as_fsdp2_does(ranks, path):
    assert max(ranks(2).run(gradient_error, path)) < 1e-6  # in bf16 it is 7e-3


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/accelerate/cpu-*.yaml")), ids=lambda path: path.stem)
def test_a_cpu_config_hides_the_gpus_of_its_machine(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("accelerate.utils.launch.get_torch_accelerator_backend", lambda **_: ("cuda", "nccl"))
    arguments = ["--config_file", str(path), "--main_process_port", str(free_port()), "script.py"]
    options, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args(arguments))
    options.deepspeed_fields_from_accelerate_config = ""
    environment = prepare_deepspeed_cmd_env(options)[1] if options.use_deepspeed else prepare_multi_gpu_env(options)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", environment["CUDA_VISIBLE_DEVICES"])
    assert torch.cuda._parse_visible_devices() == []


def test_more_ranks_than_gpus_are_refused_with_the_remedy(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1),
        pytest.raises(ConfigError, match=r"starts 8 ranks.*it has 1.*--num_processes"),
    ):
        cluster.join(1)


class NotesTheEngine(Observer):
    def on_start(self, run, step):
        model = run.parallel.model
        mesh = getattr(next(model.parameters()), "device_mesh", None)
        groups = mesh.get_all_groups() if mesh else [model.optimizer.dp_process_group]
        self.timeouts = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}
        self.threads = torch.get_num_threads()
        raise Interrupted


def engine_settings(engine, config):
    with mock.patch("os.sched_getaffinity", lambda _: range(6 * dist.get_world_size())):
        train_under(engine, config, notes := NotesTheEngine())
    torch.set_num_threads(1)
    return notes.timeouts, notes.threads


@pytest.mark.parametrize(("engine", "size", "threads"), [("hsdp", 4, 1), ("zero2", 2, 1), ("zero3-offload", 2, 6)])
def test_an_engine_has_the_runs_timeout_and_offloading_has_the_cores(ranks, engine, size, threads, shards, tmp_path):
    config = tiny_config(tmp_path, shards, timeout_seconds=1234)
    assert ranks(size).run(engine_settings, engine, config) == [({timedelta(seconds=1234)}, threads)] * size
