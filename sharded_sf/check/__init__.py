"""`sharded-sf check`: prove in about a minute that a job's devices, ranks, engine and folder work."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="sharded-sf check",
        description="Check the devices, the ranks, the engine and the folder. To check a job of several ranks, "
        "launch `-m sharded_sf.check` as you would launch the trainer.",
    )
    parser.add_argument(
        "--output_dir", "--output-dir", type=Path, default=Path(), help="where runs will be saved (default: here)"
    )
    parser.add_argument(
        "--timeout_seconds", "--timeout-seconds", type=float, default=180, help="for each check (default: 180)"
    )
    options = parser.parse_args(argv)
    if not 1 <= options.timeout_seconds <= 86_400:
        parser.error("--timeout_seconds must be from 1 to 86400")
    try:
        from sharded_sf.check.checklist import run_checks  # only now, so that --help is quick
        from sharded_sf.pretrain import cluster
    except ModuleNotFoundError as error:
        print(f"sharded-sf check: error: {error}; install sharded_sf[pretrain]", file=sys.stderr)
        return 1
    passed = all(finding.passed for finding in run_checks(options.output_dir.expanduser(), options.timeout_seconds))
    if passed:
        cluster.leave()
    return 0 if passed else 1
