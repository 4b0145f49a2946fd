"""`sharded-sf tokenize`: write a source's tokens once, for memory-mapped training."""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sharded_sf.pretrain.errors import ConfigError, TrainingError

if TYPE_CHECKING:
    from sharded_sf.pretrain.config import SourceConfig

SHARD_TOKENS = 1 << 29
VALIDATION_TOKENS = 1 << 22


def tokenize(
    source: "SourceConfig",
    destination: Path,
    tokenizer_name: str,
    *,
    validation_tokens: int = VALIDATION_TOKENS,
    shard_tokens: int = SHARD_TOKENS,
) -> dict[str, int]:
    """Write the shards and return the tokens in each file. `destination` appears only when it is whole."""
    # Imported here, so that --help does not wait for them.
    import numpy as np
    from tqdm import tqdm

    from sharded_sf.pretrain.data import shards
    from sharded_sf.pretrain.data.corpus import Corpus
    from sharded_sf.pretrain.data.prefetch import prefetched
    from sharded_sf.pretrain.data.tokenizer import Tokenizer

    if validation_tokens < 2 or shard_tokens < 1:
        raise ConfigError("validation_tokens must be at least 2, and shard_tokens at least 1")
    destination = destination.expanduser()
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise ConfigError(f"{destination} is not empty: remove it, or name another folder")
    tokenizer = Tokenizer(os.path.expanduser(tokenizer_name))  # noqa: PTH111 - Path would drop a leading ./
    corpus = Corpus(source, tokenizer, validation_tokens)

    def encoded() -> Iterator[np.ndarray]:
        # One thread reads ahead, while the tokenizer spreads each block over all cores.
        with tqdm(unit=" tokens", unit_scale=True, disable=None) as progress:
            for passages, _ in prefetched(corpus.blocks(), depth=2):
                tokens = tokenizer.pack_passages(passages)
                progress.update(len(tokens))
                yield tokens

    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{destination.name}-", dir=destination.parent) as scratch:
        folder = Path(scratch, "shards")
        tokenizer.pretrained.save_pretrained(folder / shards.TOKENIZER)
        counts = shards.write_shards(folder, prefetched(encoded(), depth=2), shard_tokens)
        corpus.validation.tofile(folder / shards.VALIDATION)
        counts[shards.VALIDATION] = len(corpus.validation)
        shards.ShardIndex(dtype=tokenizer.dtype.name, tokenizer=tokenizer.fingerprint, tokens=counts).write(folder)
        folder.replace(destination)
    return counts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sharded-sf tokenize", description="Write token shards. Train on them with --data.path DST."
    )
    parser.add_argument("path", metavar="SRC", help="a file, a quoted glob, a folder or a hub name")
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder")

    def option(name: str, text: str, **settings: object) -> None:
        # The trainer's flags have underscores, and the tool's other commands have hyphens.
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(*spellings, help=f"{text} (default: %(default)s)", **settings)  # type: ignore[arg-type]

    option("tokenizer", "a hub name, a folder, or bytes", default="bytes")
    option("text_column", "the column or JSON key that holds the text", default="text")
    option("sample_by", "a document in a text file", choices=("line", "paragraph", "file"), default="file")
    option("subset", "the configuration of a hub dataset")
    option("split", "the split to train on, or all for every local file", default="train")
    option("validation_split", "the split to validate on")
    option("validation_path", "files to validate on")
    option("validation_tokens", "the most tokens to hold out", type=int, default=VALIDATION_TOKENS)
    option("shard_tokens", "the tokens in a file", type=int, default=SHARD_TOKENS)
    return parser


@contextlib.contextmanager
def _printing_log() -> Iterator[None]:
    """Show what the readers hold out and leave out."""
    log, handler = logging.getLogger("sharded_sf.pretrain.data"), logging.StreamHandler(sys.stdout)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    from sharded_sf.pretrain.config import SourceConfig

    destination, tokenizer = options.pop("destination"), options.pop("tokenizer")
    sizes = {name: options.pop(name) for name in ("validation_tokens", "shard_tokens")}
    try:
        with _printing_log():
            counts = tokenize(SourceConfig(**options), destination, tokenizer, **sizes)
    except (TrainingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {sum(counts.values()):,} tokens in {len(counts)} files to {destination}")
    return 0
