"""Small corpora and configs, and a way to train under any engine on the pooled ranks."""

import json
import os
import random
import signal
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.torch import load_file

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import parse_config
from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.data.sources import load_tokenizer, open_sources
from sharded_sf.pretrain.errors import Interrupted, TrainingError
from sharded_sf.pretrain.loop import Observer, train
from sharded_sf.pretrain.report import TIMINGS, read_metrics

ROOT = Path(__file__).parents[2]
GPT2 = "openai-community/gpt2"
TINY_LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY = {
    "model.config": TINY_LLAMA,
    "context": 16,
    "batch_tokens": 12 * 16,
    "micro_batch_size": 3,
    "steps": 6,
    "validate_every": 3,
    "save_every": 2,
    "sample_tokens": 0,
    "data.validation_tokens": 150,
    "optimizer.warmup_steps": 2,
}


def _deepspeed(name):
    file = str(ROOT / "configs/deepspeed" / f"{name}.json")
    return {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": file}


# What `accelerate launch` puts in the environment of its ranks.
_FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
_BF16 = {"ACCELERATE_MIXED_PRECISION": "bf16"}
ENGINES = {
    "ddp": {},
    "ddp-bf16": _BF16,
    "fsdp2": _FSDP,
    "fsdp2-bf16": _FSDP | _BF16,
    "hsdp": _FSDP | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"},
    "zero0": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"},
    **{name: _deepspeed(f"cpu-{name}") for name in ("zero1", "zero2", "zero3", "zero3-offload")},
    **{f"{name}-bf16": _deepspeed(name) for name in ("zero1", "zero2", "zero3")},
}


def flags(options):
    """Command-line flags from a dictionary. Two underscores in a name stand for a dot."""
    return [
        f"--{name.replace('__', '.')}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for name, value in options.items()
    ]


def tiny_options(output_dir, data=None, **changes):
    options = TINY | {"output_dir": output_dir} | ({"data.path": data} if data else {})
    return flags(options | {name.replace("__", "."): value for name, value in changes.items()})


def tiny_config(output_dir, data=None, **changes):
    return parse_config(tiny_options(output_dir, data, **changes))


def train_under(engine, config, observer=None):
    """Run on each rank of a pool. Returns the expected error, if the run ends with one."""
    with mock.patch.dict(os.environ, ENGINES[engine]):
        try:
            train(config, observer)
        except (TrainingError, Interrupted) as error:
            return error
    return None


class Faults(Observer):
    """On the last rank alone: makes the gradient NaN in some steps, and takes a signal after another."""

    def __init__(self, nan_in=(), signal_after=None, number=signal.SIGUSR1):
        self.nan_in, self.signal_after, self.number = nan_in, signal_after, number

    def on_start(self, run, step):
        self.step = step + 1
        run.engine.module.get_output_embeddings().register_forward_hook(self._spoil)

    def _spoil(self, module, inputs, logits):
        spoilt = module.training and self.step in self.nan_in and cluster.rank() == cluster.size() - 1
        return logits * float("nan") if spoilt else logits

    def on_step(self, run, metrics):
        self.step = metrics["step"] + 1
        if metrics["step"] == self.signal_after and cluster.rank() == cluster.size() - 1:
            signal.raise_signal(self.number)


def documents(count, seed=0):
    """Distinct texts of uneven length, with some that are not ASCII."""
    generator = random.Random(seed)
    words = ["the", "river", "runs", "through", "a", "valley", "naïve", "水", "where", "loss", "falls", "slowly"]
    return [f"{seed}.{n} " + " ".join(generator.choices(words, k=generator.randint(3, 20))) for n in range(count)]


def write_jsonl(path, texts, column="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts), encoding="utf-8")
    return path


def write_fineweb(path, texts, row_group_size=16):
    """A Parquet file with FineWeb's columns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count = len(texts)
    columns = {
        "text": pa.array(texts, pa.string()),
        "id": [f"<urn:uuid:{n}>" for n in range(count)],
        "dump": ["CC-MAIN-2024-10"] * count,
        "url": [f"https://example.org/{n}" for n in range(count)],
        "date": ["2024-02-20T21:10:55Z"] * count,
        "file_path": ["segments/0.warc.gz"] * count,
        "language": ["en"] * count,
        "language_score": [0.9] * count,
        "token_count": [100] * count,
    }
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def mixture(data=None, **changes):
    config = tiny_config("unused", data, **changes)
    return Mixture(config, open_sources(config, load_tokenizer(config.data)))


def take(data, count=45, *start):
    with closing(data.batches(*start)) as batches:
        return list(islice(batches, count))


def tokens_of(batches):
    return np.concatenate([batch.tokens.ravel() for batch in batches]).tolist()


def whole_documents(tokens, end=256):
    ends = [index for index, token in enumerate(tokens) if token == end]
    return [tokens[start + 1 : stop] for start, stop in zip([-1, *ends], ends, strict=False)]


def texts_of(tokens):
    return [bytes(document).decode() for document in whole_documents(list(tokens))]


def metrics_of(output_dir):
    """The logged metrics, timings aside."""
    return [{key: record[key] for key in record if key not in TIMINGS} for record in read_metrics(output_dir)]


def weights_of(output_dir):
    return load_file(Path(output_dir) / "model/model.safetensors")


def assert_same_run(one, other):
    assert metrics_of(one) == metrics_of(other)
    ours, theirs = weights_of(one), weights_of(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


def checkpoint(output_dir, step):
    return Path(output_dir, f"checkpoints/step-{step:08}")


def contents_of(folder):
    """Every file under a folder, by its relative name."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoint_steps(output_dir):
    return sorted(int(path.name[5:]) for path in Path(output_dir, "checkpoints").glob("step-*"))
