"""Making what is written last: syncs, companion files, and folders that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sharded_sf.format.errors import CheckpointError, naming_errors
from sharded_sf.format.manifest import CompanionInfo, StrPath, checksum


def sync(path: Path) -> None:
    """Flush a file, or the names in a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, content: bytes) -> None:
    with naming_errors(path), path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, and sync every new name."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    with naming_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in missing:
            sync(path.parent)


def write_companions(folder: Path, contents: Mapping[str, bytes], prefix: str = "") -> dict[str, CompanionInfo]:
    for name, content in contents.items():
        write_synced(folder / (prefix + name), content)
    return {name: CompanionInfo(prefix + name, len(data), checksum(data)) for name, data in contents.items()}


def check_destination(dst: StrPath, sources: Iterable[StrPath], overwrite: bool) -> Path:
    """Return the real path of a folder that a conversion may make or replace."""
    folder = Path(os.path.realpath(dst))
    for src in sources:
        source = Path(os.path.realpath(src))
        if folder.is_relative_to(source) or source.is_relative_to(folder):
            raise CheckpointError(f"the destination {dst} must lie apart from the source {src}")
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"the destination {dst} is a file; name a folder")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise CheckpointError(
            f"the destination {dst} is not empty; pass --overwrite (overwrite=True in Python) to replace all of it"
        )
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise CheckpointError(f"the destination {dst} is in use as a mount point or a working directory")
    return folder


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give the block a sibling folder to write in, which takes the place of `folder` if the block succeeds."""
    make_folder(folder.parent)
    prefix, token = f".{folder.name}.partial-", secrets.token_hex(4)
    for sibling in folder.parent.iterdir():
        if sibling.name[: -len(token)] == prefix:  # left by a conversion that was killed
            shutil.rmtree(sibling, ignore_errors=True)
    staging = folder.with_name(prefix + token)
    with naming_errors(folder):
        staging.mkdir()
    try:
        yield staging
        with naming_errors(folder):
            sync(staging)
            _replace_folder(folder, staging, folder.with_name(f".{folder.name}.replaced-{token}"))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace_folder(folder: Path, new: Path, aside: Path) -> None:
    if folder.exists():
        folder.rename(aside)
    try:
        new.rename(folder)
    except BaseException:
        if aside.exists():
            aside.rename(folder)
        raise
    sync(folder.parent)
    shutil.rmtree(aside, ignore_errors=True)
