"""Several nodes as they really are: each a network namespace with its own name, on a bridge."""

import os
import secrets
import shutil
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch.distributed as dist

from tests.pretrain.support import ROOT, metrics_of, tiny_config, tiny_options, train_under
from tests.pretrain.test_launch import ENDLESS, PATIENCE, kill, saved_step, wait_until
from tests.ranks import free_port


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Cluster:
    """The bridge is in a namespace too, so nothing changes on the machine's own network."""

    def __init__(self, folder):
        self.folder, self.prefix, self.namespaces, self.processes = folder, f"sf{secrets.token_hex(3)}", [], []
        self.switch = self._namespace("switch")
        ip(f"-n {self.switch} link add bridge type bridge")
        ip(f"-n {self.switch} link set bridge up")

    def start(self, node, *command, **variables):
        """Start a command on a new machine. As on Debian, its own name resolves to 127.0.1.1."""
        name, number = f"node{node}", len(self.namespaces)
        space = self._namespace(f"{name}-{number}")
        ip(f"-n {self.switch} link add port{number} type veth peer name eth0 netns {space}")
        ip(f"-n {self.switch} link set port{number} master bridge up")
        ip(f"-n {space} address add 10.77.0.{number}/24 dev eth0")
        for interface in "eth0", "lo":
            ip(f"-n {space} link set {interface} up")
        hosts = self.folder / f"hosts{number}"
        hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n" + ("10.77.0.1 node0\n" if node else ""))
        settings = {"NODES": 2, "NODE_RANK": node, "RANKS_PER_NODE": 1, "MAIN_ADDRESS": "node0", "OMP_NUM_THREADS": 1}
        environment = os.environ | {name: str(value) for name, value in (settings | variables).items()}
        del environment["GLOO_SOCKET_IFNAME"]
        prepare = [
            "sh",
            "-c",
            'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"',
            "sh",
            name,
            hosts,
        ]
        command = ["ip", "netns", "exec", space, "unshare", "--uts", *prepare, *command]
        with (self.folder / f"output{number}").open("w") as output:
            process = psutil.Popen(list(map(str, command)), cwd=ROOT, env=environment, stdout=output, stderr=output)
        process.port, process.output = f"port{number}", (self.folder / f"output{number}").read_text
        self.processes.append(process)
        return process

    def lose(self, process):
        """Its cable goes first, so that no connection is closed and the others are left waiting."""
        ip(f"-n {self.switch} link set {process.port} down")
        kill(process)

    def close(self):
        for process in self.processes:
            kill(process)
            print(process.output())
        for space in self.namespaces:
            ip(f"netns delete {space}")

    def _namespace(self, name):
        ip(f"netns add {self.prefix}-{name}")
        self.namespaces.append(f"{self.prefix}-{name}")
        return self.namespaces[-1]


@pytest.fixture
def cluster(tmp_path):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    try:
        cluster = Cluster(tmp_path)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot make network namespaces: {error.stderr.decode()}")
    yield cluster
    cluster.close()


def test_the_check_passes_on_two_hosts(cluster, tmp_path):
    command = "launch/node.sh", "configs/accelerate/cpu-fsdp2.yaml", "--output_dir", tmp_path / "runs"
    nodes = [cluster.start(node, *command, MODULE="sharded_sf.check") for node in (0, 1)]
    statuses = [node.wait(PATIENCE) for node in nodes]
    table = nodes[0].output()
    assert "2 ranks on 2 hosts" in table and "FSDP2 in fp32" in table
    failed = [line for line in table.splitlines() if line.startswith("FAIL")]
    assert all("slowest rank" in line for line in failed)  # on a busy machine, one of them may truly be slow
    assert statuses == [int(bool(failed))] * 2


def test_a_node_is_replaced_while_the_other_is_stuck(cluster, ranks, shards, tmp_path):
    run = tmp_path / "run"
    options = tiny_options(run, shards, steps=ENDLESS, timeout_seconds=100 * PATIENCE)
    command = "launch/node.sh", "configs/accelerate/cpu-ddp.yaml", *options
    first, second = (cluster.start(node, *command, MAX_RESTARTS=1) for node in (0, 1))
    wait_until(lambda: saved_step(run), first)
    cluster.lose(second)
    replacement = cluster.start(1, *command, MAX_RESTARTS=1)
    wait_until(lambda: "Resuming" in (run / "train.log").read_text(), first)
    assert "rank 1 has been started anew" in first.output()
    replacement.children()[0].terminate()
    assert [first.wait(PATIENCE), replacement.wait(PATIENCE)] == [143, 143]

    logged = metrics_of(run)
    ranks(2).run(train_under, "ddp", tiny_config(tmp_path / "unbroken", shards, steps=len(logged) + 1))
    assert logged == metrics_of(tmp_path / "unbroken")[:-1]


def as_rank(rank, size, port=29500):
    return {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_ADDR": "node0", "MASTER_PORT": port}


def test_a_script_of_the_users_saves_with_no_help_from_gloos_defaults(cluster, tmp_path):
    """The fake group stands for NCCL, which finds its network by itself."""
    script = f"""
        import torch, sharded_sf
        from torch.testing._internal.distributed import fake_pg
        store, rank, size = next(torch.distributed.rendezvous("env://"))
        torch.distributed.init_process_group("fake", store=store, rank=rank, world_size=size)
        model = torch.nn.Linear(2, 2)
        optimizer = sharded_sf.RefinedSFAdamW(model.parameters())
        sharded_sf.save_checkpoint({str(tmp_path / "saved")!r}, model, optimizer, extra=rank + 7, blocking=False).wait()
        assert sharded_sf.load_checkpoint({str(tmp_path / "saved")!r}, model, optimizer) == 7
    """
    nodes = [cluster.start(node, sys.executable, "-c", textwrap.dedent(script), **as_rank(node, 2)) for node in (0, 1)]
    assert [node.wait(PATIENCE) for node in nodes] == [0, 0]


def checked_by_rank_0(others_code, size, timeout_seconds):
    """Rank 0 runs the check, and rank 1 some code. This test stands for the launcher, whose store they meet in."""
    launcher = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}

    def start(rank, *arguments):
        variables = {name: str(value) for name, value in (as_rank(rank, size, launcher.port) | shared).items()}
        return subprocess.Popen(
            [sys.executable, *arguments], env=os.environ | variables, stdout=subprocess.PIPE, text=True
        )

    other = start(1, "-c", f"from sharded_sf.pretrain import cluster; cluster.join({PATIENCE}); {others_code}")
    try:
        checker = start(0, "-m", "sharded_sf.check", "--timeout_seconds", str(timeout_seconds))
        table = checker.communicate(timeout=PATIENCE)[0]
    finally:
        other.kill()
    assert checker.returncode == 1
    return table


@pytest.mark.parametrize(
    ("others_code", "size", "words"),
    [("", 3, "rank 2 of 3 did not come"), ("import time; time.sleep(999)", 2, "rank 1 does not answer")],
    ids=["never came", "hangs"],
)
def test_the_check_names_a_missing_rank(others_code, size, words):
    assert f"FAIL  ranks meet  {words}" in checked_by_rank_0(others_code, size, timeout_seconds=3)
