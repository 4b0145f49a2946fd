"""Real launches, through the scripts in launch/, on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml
from accelerate.commands import launch
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from torch.utils.cpp_extension import _get_build_directory

from sharded_sf.pretrain.config import parse_config
from tests.pretrain.support import ROOT, assert_same_run, metrics_of, tiny_config, tiny_options, train_under
from tests.ranks import free_port

PATIENCE = 400
ENDLESS = 10**6  # steps, so that the run is still going whenever the test acts


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def start(cache):
    """Starts a command in the checkout, and kills what is left of it after the test."""
    started = []

    def start(*command, **variables):
        variables = os.environ | {"LOCAL_CACHE": cache, "MAX_RESTARTS": 0, "OMP_NUM_THREADS": 1} | variables
        environment = {name: str(value) for name, value in variables.items()}
        started.append(psutil.Popen(list(map(str, command)), cwd=ROOT, env=environment))
        return started[-1]

    yield start
    for process in started:
        kill(process)


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            each.kill()


def two_nodes(start, accelerate_config, options, **variables):
    cluster = {"NODES": 2, "RANKS_PER_NODE": 1, "MAIN_ADDRESS": "127.0.0.1", "MAIN_PORT": free_port()}
    command = ["launch/node.sh", f"configs/accelerate/{accelerate_config}.yaml", *options]
    return [start(*command, **cluster, **variables, NODE_RANK=rank) for rank in (0, 1)]


def saved_step(output_dir):
    return max((int(path.parent.name[5:]) for path in output_dir.glob("checkpoints/*/manifest.json")), default=0)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # in a container, nothing may reap an orphan
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process is None or process.poll() is None, "the launch has ended"
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_two_nodes_match_one(start, ranks, shards, tmp_path):
    awkward = tmp_path / "two nodes; $HOME 'quoted'"
    built = _get_build_directory("", verbose=False)  # DeepSpeed's extension takes half a minute to build anew
    nodes = two_nodes(start, "cpu-zero3", tiny_options(awkward, shards), TORCH_EXTENSIONS_DIR=built)
    assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    assert ranks(2).run(train_under, "zero3", tiny_config(tmp_path / "one", shards)) == [None] * 2
    assert_same_run(awkward, tmp_path / "one")


def test_a_killed_node_ends_the_job_and_the_run_resumes(start, ranks, text, tmp_path):
    run = tmp_path / "run"
    first, second = two_nodes(start, "cpu-fsdp2", tiny_options(run, text, steps=ENDLESS, save_every=1))
    wait_until(lambda: saved_step(run) >= 3, second)
    kill(second)  # a save is nearly always under way
    assert first.wait(PATIENCE) == 1

    steps = saved_step(run) + 3
    nodes = two_nodes(start, "cpu-fsdp2", tiny_options(run, text, steps=steps, save_every=1))
    assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    assert ranks(2).run(train_under, "fsdp2", tiny_config(tmp_path / "unbroken", text, steps=steps)) == [None] * 2
    assert_same_run(run, tmp_path / "unbroken")


def test_a_job_comes_back_after_a_rank_dies_and_stops_when_one_is_signalled(start, ranks, shards, tmp_path):
    run = tmp_path / "run"
    command = ["launch/node.sh", "configs/accelerate/cpu-ddp.yaml", *tiny_options(run, shards, steps=ENDLESS)]
    node = start(*command, RANKS_PER_NODE=2, MAX_RESTARTS=2, MAIN_PORT=free_port())
    wait_until(lambda: saved_step(run), node)
    node.children()[-1].kill()
    wait_until(lambda: "Resuming" in (run / "train.log").read_text(), node)
    node.children()[-1].terminate()
    assert node.wait(PATIENCE) == 128 + signal.SIGTERM

    logged = metrics_of(run)
    assert logged[-1]["step"] == saved_step(run)
    assert (run / "train.log").read_text().count("Resuming") == 1, "the interrupted job was restarted"
    ranks(2).run(train_under, "ddp", tiny_config(tmp_path / "unbroken", shards, steps=len(logged) + 1))
    assert logged == metrics_of(tmp_path / "unbroken")[:-1]


def test_the_batch_script_passes_a_signal_on_and_requeues(start, shards, tmp_path):
    slurm = {
        "scontrol": f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > "{tmp_path}/requests"; fi',
        "squeue": "echo RUNNING",
        "srun": 'while [ "$1" != launch/node.sh ]; do shift; done; exec "$@"',
    }
    for name, script in slurm.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    run = tmp_path / "run"
    job = start(
        *("launch/slurm.sbatch", "configs/accelerate/cpu-ddp.yaml"),
        *tiny_options(run, shards, steps=ENDLESS, save_every=ENDLESS),
        **{"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "node1", "RANKS_PER_NODE": 1, "MAIN_PORT": free_port()},
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    )
    wait_until((run / "metrics.jsonl").exists, job)
    job.terminate()
    assert job.wait(PATIENCE) in (128 + signal.SIGUSR1, 128 + signal.SIGTERM)
    assert saved_step(run) == metrics_of(run)[-1]["step"]
    assert (tmp_path / "requests").read_text() == "requeue 7\n"


def test_ranks_save_when_a_signal_kills_a_bare_launcher(start, shards, tmp_path):
    launcher = start(
        *("accelerate", "launch", "--config_file", "configs/accelerate/cpu-ddp.yaml"),
        *("--main_process_port", free_port(), "-m", "sharded_sf.pretrain"),
        *tiny_options(tmp_path, shards, steps=ENDLESS, save_every=ENDLESS),
    )
    wait_until((tmp_path / "metrics.jsonl").exists, launcher)
    orphans = launcher.children()
    launcher.send_signal(signal.SIGUSR1)
    try:
        wait_until(lambda: all(map(has_ended, orphans)))
    finally:
        for orphan in orphans:
            kill(orphan)
    assert saved_step(tmp_path) == metrics_of(tmp_path)[-1]["step"]


def test_a_mistake_gives_one_line_and_status_1():
    result = subprocess.run([sys.executable, "-m", "sharded_sf.pretrain", "--stepz=1"], capture_output=True, text=True)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1 and "--stepz" in result.stderr


def test_the_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", "launch/node.sh", "launch/slurm.sbatch"], cwd=ROOT, check=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/accelerate/*.yaml")), ids=lambda path: path.stem)
def test_an_accelerate_config_selects_what_its_name_says(path):
    arguments = ["--config_file", str(path), "--main_process_port", str(free_port()), "script.py"]
    options, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args(arguments))
    if "zero" in path.stem:
        options.deepspeed_fields_from_accelerate_config = ""
        command, environment = prepare_deepspeed_cmd_env(options)
        assert command is None, "DeepSpeed's own launcher would need ssh"
        settings = json.loads((ROOT / environment["ACCELERATE_DEEPSPEED_CONFIG_FILE"]).read_text())
        assert f"zero{settings['zero_optimization']['stage']}" in path.stem
        assert ("offload_optimizer" in settings["zero_optimization"]) == ("offload" in path.stem)
        in_bf16 = settings["bf16"]["enabled"]
    else:
        environment = prepare_multi_gpu_env(options)
        assert options.use_fsdp or options.multi_gpu
        assert environment.get("FSDP_VERSION") == (None if "ddp" in path.stem else "2")
        assert environment.get("PARALLELISM_CONFIG_DP_SHARD_SIZE") == ("8" if "hsdp" in path.stem else None)
        in_bf16 = environment["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert in_bf16 != path.stem.startswith("cpu")
    assert (options.num_machines > 1) == path.stem.startswith("multinode")


def test_the_kubernetes_manifest_agrees_with_itself_and_with_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)
    service, job = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert int(variables["NODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert variables["MAIN_ADDRESS"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    accelerate_config, *options = container["args"]
    assert os.access(container["command"][0], os.X_OK) and (ROOT / accelerate_config).is_file()
    parse_config(options).micro_batches(job["spec"]["completions"] * container["resources"]["limits"]["nvidia.com/gpu"])
