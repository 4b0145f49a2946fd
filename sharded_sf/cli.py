"""The `sharded-sf` command. Each subcommand imports what it needs only when it runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from sharded_sf.format.describe import as_text, printable
from sharded_sf.format.dtypes import WEIGHT_DTYPES
from sharded_sf.format.errors import CheckpointError

# Subcommand: the module and the function that take its options as keywords, and its summary.
CHECKPOINT_COMMANDS = {
    "consolidate": (
        "format.convert",
        "consolidate_checkpoint",
        "make every tensor whole; DST loads as x too",
    ),
    "shard": ("format.convert", "shard_checkpoint", "split into rank files of about equal size"),
    "export": ("format.convert", "export_model", "write x alone, as a model or adapter that from_pretrained loads"),
    "inspect": ("format.describe", "inspect_checkpoint", "show the step, hyperparameters, layout and sizes"),
    "verify": ("format.verify", "verify_checkpoint", "check every checksum, the coverage, and for NaN or inf"),
    "import": (
        "checkpoint.importers",
        "import_checkpoint",
        "convert from DeepSpeed, DCP, Trainer, a model or torch.save",
    ),
}
# Subcommand: the module whose `main` parses the arguments itself, and its summary.
OTHER_COMMANDS = {
    "init": ("starter", "write configs/ and launch/ into a folder"),
    "check": ("check", "check the device, the kernels, and a save and a load"),
    "tokenize": ("pretrain.tokenize", "write token shards for pretraining"),
    "compare": ("study", "train several optimizers alike and report on them"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sharded-sf", description="Convert and check checkpoints, and prepare training runs.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands = {}
    for name, (*_, summary) in CHECKPOINT_COMMANDS.items():
        command = commands[name] = subparsers.add_parser(name, help=summary, description=summary)
        source = "the folder or file to import" if name == "import" else "a sharded or consolidated checkpoint"
        command.add_argument("src", metavar="SRC", help=source)
    for name in ("consolidate", "shard", "export", "import"):
        commands[name].add_argument("dst", metavar="DST", help="the folder to write")
        commands[name].add_argument("--overwrite", action="store_true", help="replace DST and all that it holds")
    for name in ("consolidate", "export", "import"):
        commands[name].add_argument(
            "--max-shard-size", default=argparse.SUPPRESS, metavar="SIZE", help="of a file (default: 5GB)"
        )
    commands["shard"].add_argument("--ranks", type=int, required=True, metavar="N", help="the number of files")
    commands["export"].add_argument("--dtype", choices=WEIGHT_DTYPES, help="default: x as it is stored")
    commands["inspect"].add_argument("--json", action="store_true", help="print JSON")
    commands["import"].add_argument(
        "--names", metavar="FILE", help="the optimizer's parameters, one a line, if SRC leaves them in doubt"
    )
    for name, (_, summary) in OTHER_COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv and argv[0] in OTHER_COMMANDS:
        return _hand_on(argv[0], argv[1:])
    options = vars(build_parser().parse_args(argv))
    command = options.pop("command")
    try:
        _run(command, options)
    except (CheckpointError, OSError) as error:
        return _fail(command, str(error))
    except KeyboardInterrupt:
        return 130
    return 0


def _run(command: str, options: dict[str, Any]) -> None:
    module, function, _ = CHECKPOINT_COMMANDS[command]
    as_json = options.pop("json", False)
    result = getattr(import_module(f"sharded_sf.{module}"), function)(**options)
    if command == "inspect":
        print(json.dumps(result, indent=2) if as_json else as_text(result))
    elif command == "verify":
        print(f"OK: step {result.step:,}, {len(result.tensors):,} tensors, {len(result.files):,} data files")


def _hand_on(command: str, argv: list[str]) -> int:
    try:
        module = import_module(f"sharded_sf.{OTHER_COMMANDS[command][0]}")
    except ModuleNotFoundError as error:
        return _fail(command, f"{error}; install sharded_sf[pretrain]")
    return module.main(argv) or 0


def _fail(command: str, message: str) -> int:
    print(f"sharded-sf {command}: error: {printable(message)}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
