"""`sharded-sf compare`: train several optimizers alike, and report on them."""

import sys
from collections.abc import Sequence
from pathlib import Path

from sharded_sf.pretrain.stopping import exit_status
from sharded_sf.study.config import parse_study


def main(argv: Sequence[str] | None = None) -> int:
    with exit_status():
        study = parse_study(sys.argv[1:] if argv is None else argv)
        # Imported only now: --help is quick, and a signal during the slow imports is already handled.
        from sharded_sf.pretrain import cluster
        from sharded_sf.study.runner import compare

        sys.path.append(str(Path.cwd()))  # for the user's own optimizers, as under `python -m`
        compare(study)
        cluster.leave()
    return 0
