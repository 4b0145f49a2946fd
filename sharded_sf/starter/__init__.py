"""`sharded-sf init`: write the configs and launchers into a folder of the user's.

In the repository, `configs` and `launch` beside this file link to the top-level folders. A wheel holds their files.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sharded_sf.format.errors import some_of

_FOLDERS = ("configs", "launch")


def write_starter_files(destination: Path, *, overwrite: bool = False) -> int:
    """Write the files that `destination` lacks, and return their number. Nothing is written if one of them differs."""
    source = Path(__file__).parent
    files = sorted(path for folder in _FOLDERS for path in (source / folder).rglob("*") if path.is_file())
    contents = {destination / path.relative_to(source): path.read_bytes() for path in files}
    to_write = {path: text for path, text in contents.items() if not (path.is_file() and path.read_bytes() == text)}
    if not overwrite and (taken := [path for path in to_write if path.exists() or path.is_symlink()]):
        raise FileExistsError(
            f"this release has other contents for {some_of(taken)}. Name another folder, or pass --overwrite"
        )
    for path in to_write:
        if path.is_dir() and not path.is_symlink():
            raise IsADirectoryError(f"{path} is a folder, where a file belongs")
        if blocked := [above for above in path.parents if os.path.lexists(above) and not above.is_dir()]:
            raise NotADirectoryError(f"{blocked[0]} is no folder")
    for path, text in to_write.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # if it is a link, what it points to stays as it is
        path.touch(0o777 if text.startswith(b"#!") else 0o666)
        path.write_bytes(text)
    return len(to_write)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sharded-sf init", description="Write configs/ and launch/ into a folder.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="it is made if it does not exist")
    parser.add_argument("--overwrite", action="store_true", help="replace files that differ from this release's")
    options = parser.parse_args(argv)
    try:
        count = write_starter_files(options.folder, overwrite=options.overwrite)
    except OSError as error:
        print(f"sharded-sf init: error: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {count} files to {options.folder}. Run the trainer and the launchers from that folder.")
    return 0
