"""`sharded-sf init`, from the checkout and from an installed package."""

import os
import shutil
import subprocess
import sys

import pytest

from sharded_sf.cli import main
from tests.pretrain.support import ROOT, contents_of, metrics_of, tiny_options
from tests.ranks import free_port


def shipped():
    return {f"{top}/{name}": text for top in ("configs", "launch") for name, text in contents_of(ROOT / top).items()}


def test_a_users_edit_is_kept_unless_overwriting_is_asked_for(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == main(["init", str(tmp_path)]) == 0
    assert contents_of(tmp_path) == shipped()
    (tmp_path / "configs/train/demo.yaml").write_text("steps: 7")
    (tmp_path / "launch/node.sh").unlink()
    before = contents_of(tmp_path)
    assert main(["init", str(tmp_path)]) == 1
    assert "demo.yaml" in capsys.readouterr().err and contents_of(tmp_path) == before
    assert main(["init", str(tmp_path), "--overwrite"]) == 0
    assert contents_of(tmp_path) == shipped()


@pytest.mark.parametrize("obstacle", ["project", "project/launch", "project/launch/node.sh/notes"])
def test_a_file_in_the_place_of_a_folder_gives_one_line_and_nothing_is_written(obstacle, tmp_path, capsys):
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    assert main(["init", str(tmp_path / "project"), "--overwrite"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1 and contents_of(tmp_path) == {obstacle: b"mine"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package as a repository of its own, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in "sharded_sf", "configs", "launch":
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m."],
    ):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git URL"])
def test_an_installed_package_writes_files_that_work_with_no_checkout(route, repository, tmp_path):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps", "--no-build-isolation"], check=True)

    source, site, project = f"git+{repository.as_uri()}", tmp_path / "site", tmp_path / "my project"
    if route == "wheel":
        pip("wheel", repository, "--wheel-dir", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    pip("install", source, "--target", site, "--no-compile")
    assert not (site / "sharded_sf/starter/configs").is_symlink()
    environment = os.environ | {"PYTHONPATH": str(site), "MAIN_PORT": str(free_port()), "RANKS_PER_NODE": "1"}
    where = [sys.executable, "-c", "import sharded_sf; print(sharded_sf.__file__)"]
    assert str(site) in subprocess.check_output(where, cwd=tmp_path, env=environment, text=True)
    subprocess.run([site / "bin/sharded-sf", "init", project], cwd=tmp_path, env=environment, check=True)
    assert contents_of(project) == shipped()
    assert all(os.access(project / "launch" / name, os.X_OK) for name in ("node.sh", "slurm.sbatch"))
    if route == "wheel":
        options = ["--config", "configs/train/demo.yaml", *tiny_options("run", steps=2)]
        launch = ["launch/node.sh", "configs/accelerate/cpu-zero2.yaml", *options]
        subprocess.run(launch, cwd=project, env=environment, check=True)
        assert len(metrics_of(project / "run")) == 2
