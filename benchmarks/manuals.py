"""Make the token shards that the Muon studies train on, from four Debian packages.

    apt-get download linux-doc-6.1 python3.11-doc perl-doc dict-gcide
    python -m benchmarks.manuals *.deb

It writes data/manuals, from the first three, and data/dictionary. Each gets a tokenizer of its own.
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

VOCABULARY_SIZE = 2048
LINES_IN_A_PASSAGE = 100
VALIDATION_TOKENS = 131_072
END_OF_TEXT = "<|endoftext|>"


def read_manuals(root):
    files = sorted([*root.rglob("*.rst.txt"), *root.rglob("*.pod")])
    return [file.read_text("utf-8", "replace") for file in files if "translations" not in file.parts]


def read_dictionary(root):
    return [gzip.decompress((root / "usr/share/dictd/gcide.dict.dz").read_bytes()).decode("utf-8", "replace")]


def shuffled_passages(texts):
    """Short passages in random order, so that those held out are a fair sample. None comes twice."""
    passages = {}
    for text in texts:
        lines = text.splitlines(keepends=True)
        for start in range(0, len(lines), LINES_IN_A_PASSAGE):
            passages["".join(lines[start : start + LINES_IN_A_PASSAGE])] = None
    return random.Random(0).sample(list(passages), len(passages))


def write_shards(passages, destination, scratch):
    text, tokenizer_folder = scratch / "text.jsonl", scratch / "tokenizer"
    text.write_text("".join(json.dumps({"text": passage}) + "\n" for passage in passages))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(passages, VOCABULARY_SIZE, special_tokens=[END_OF_TEXT], show_progress=False)
    tokenizer.save(str(scratch / "tokenizer.json"))
    wrapped = PreTrainedTokenizerFast(tokenizer_file=str(scratch / "tokenizer.json"), eos_token=END_OF_TEXT)
    wrapped.save_pretrained(tokenizer_folder)
    options = ["--tokenizer", tokenizer_folder, "--validation_tokens", str(VALIDATION_TOKENS)]
    subprocess.run([sys.executable, "-m", "sharded_sf.cli", "tokenize", text, destination, *options], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", nargs=4, type=Path, help="the .deb files")
    parser.add_argument("--output_dir", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "packages")
        for package in arguments.packages:
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
        for name, read in {"manuals": read_manuals, "dictionary": read_dictionary}.items():
            write_shards(shuffled_passages(read(root)), arguments.output_dir / name, Path(scratch))


if __name__ == "__main__":
    main()
