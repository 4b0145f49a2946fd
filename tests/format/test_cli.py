import json
import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest

from sharded_sf.cli import main
from sharded_sf.format.layouts import plan_ranks
from sharded_sf.format.manifest import Manifest, TensorInfo
from sharded_sf.format.writer import write_files
from tests.format.samples import snapshot, write_sample

WRITERS = [["consolidate"], ["export"], ["shard", "--ranks", "2"]]


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sample(tmp_path / "src")
    return tmp_path / "src"


def run_python(code, *argv, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, argv)], text=True, check=True, **options)


def test_inspect_needs_the_manifest_alone(sample, capsys):
    for file in sample.glob("save-*"):
        file.unlink()
    assert main(["inspect", "src", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["step"], summary["layout"], summary["files"]) == (7, "sharded", 3)
    assert summary["groups"][1]["hyperparameters"]["lr"] == 0.02
    assert summary["tensors"]["frozen"] == {"tensors": 1, "elements": 15}
    assert main(["inspect", "src"]) == 0
    assert "lr=0.02" in capsys.readouterr().out


@pytest.mark.parametrize("command", WRITERS)
def test_a_destination_is_replaced_only_when_asked(sample, tmp_path, capsys, command):
    (tmp_path / "dst").mkdir()
    assert main([*command, "src", "dst"]) == 0
    (tmp_path / "dst/notes.txt").write_text("mine")
    assert main([*command, "src", "dst"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "dst/notes.txt").exists()
    (tmp_path / ".dst.partial-0123abcd").mkdir()
    assert main([*command, "src", "dst/", "--overwrite"]) == 0
    assert not (tmp_path / "dst/notes.txt").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dst", "src"]


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("dst", ["src", "src/", "src/inside", ".", "link", "link/inside", "x/../src"])
def test_the_source_is_never_written(sample, tmp_path, capsys, command, dst):
    (tmp_path / "link").symlink_to(sample)
    before = snapshot(sample)
    assert main([*command, "src", dst, "--overwrite"]) == 1
    assert "apart from the source" in capsys.readouterr().err
    assert snapshot(sample) == before


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["verify", "no\nwhere"], "does not exist"),
        (["inspect", "src/manifest.json"], "is a file"),
        (["inspect", "."], "manifest.json is missing"),
        (["shard", "src", "dst", "--ranks", "0"], "from 1 to"),
        (["shard", "src", "dst"], "--ranks"),
        (["export", "src", "dst", "--dtype", "int4"], "int4"),
        (["consolidate", "src", "dst", "--max-shard-size", "big"], "not a size"),
        (["consolidate", "src", "file", "--overwrite"], "is a file"),
        (["consolidate", "src", "file/dst"], "file"),
        (["import", "nowhere", "dst"], "does not exist"),
        (["import", "file", "dst"], "file"),
        (["frobnicate"], "frobnicate"),
        ([], "COMMAND"),
    ],
)
def test_a_mistake_is_one_line(sample, tmp_path, capsys, argv, cause):
    (tmp_path / "file").write_text("text")
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(argv))
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code and cause in line


@pytest.mark.parametrize(("command", "heavy"), [("inspect", "numpy"), ("verify", "torch")])
def test_it_starts_light(sample, command, heavy):
    code = f"import sys; from sharded_sf.cli import main; assert main() == 0 and {heavy!r} not in sys.modules"
    run_python(code, command, sample)


def test_progress_shows_on_a_terminal_only(sample):
    code = "from sharded_sf.cli import main; main()"
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    run_python(code, "consolidate", sample, "a", stderr=theirs)
    os.close(theirs)
    assert b"consolidate:" in os.read(ours, 4096)
    os.close(ours)
    assert run_python(code, "consolidate", sample, "b", capture_output=True).stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_tensor_larger_than_the_memory_used(tmp_path):
    tensors = {"w": TensorInfo("frozen", (2**13, 2**14), "float32", {"weight": "float32"})}
    manifest = Manifest(optimizer="", storage="plain", groups=[], tensors=tensors)
    (tmp_path / "src").mkdir()
    plan = plan_ranks(tensors, 3, manifest.save_id)
    manifest.files = write_files(tmp_path / "src", plan, lambda _, p: np.ones(p.numel, "float32"), manifest)
    (tmp_path / "src/manifest.json").write_bytes(manifest.encode())
    code = "from sharded_sf.cli import main; assert main() == 0; print(open('/proc/self/status').read())"
    status = run_python(code, "consolidate", tmp_path / "src", tmp_path / "dst", capture_output=True).stdout
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < tensors["w"].nbytes("weight") / 2
    for file in tmp_path.glob("*/*.safetensors"):
        file.unlink()
