"""What a result depends on, so that a changed study never takes an old one for its own.

The conditions are what all runs share: if they change, the folder is refused. The rest belongs to one run,
and names its folder: if that changes, it is another run.
"""

import inspect
import json
import os
import pkgutil
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env

from sharded_sf.format.disk import write_synced
from sharded_sf.optim.base import KernelOptimizer
from sharded_sf.pretrain import changes, cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data import fingerprint
from sharded_sf.pretrain.data.sources import load_tokenizer, open_sources
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import describe_model, identify_model
from sharded_sf.pretrain.optimizers import SHORT_NAMES
from sharded_sf.pretrain.parallel import accelerator_for
from sharded_sf.pretrain.report import dotted
from sharded_sf.study.config import Study

CONDITIONS = "conditions.json"
RUNS = "runs"

# The trainer's options that belong to a single run, or change no result.
_NOT_CONDITIONS = {
    *("optimizer", "seed", "output_dir"),
    *("save_every", "keep_last", "keep_every", "trackers", "peak_tflops", "sample_tokens"),
    *("save_every_minutes", "export_every", "export_dtype"),
    *("time_limit_minutes", "timeout_seconds", "dry_run_ranks"),
}
# A built-in optimizer's step is spread over these folders of the package.
_OPTIMIZER_CODE = ("rules", "kernels", "optim")
# These are recorded, but what they point to is compared.
_PLACES = {"train.data.path", "train.data.validation_path", "train.data.tokenizer", "train.model.name"}


def conditions_of(study: Study) -> dict[str, Any]:
    """Return what all the runs of a study share. Every rank calls this."""
    options = changes.options_of(study.train)
    conditions = {
        "train": {name: value for name, value in options.items() if name.partition(".")[0] not in _NOT_CONDITIONS},
        "statistics_every": study.statistics_every,
        "launch": _launch(study.train),
        "version": {package: version(package) for package in ("sharded_sf", "torch", "transformers")},
        **cluster.on_main(lambda: _contents(study.train)),
    }
    return dotted(json.loads(json.dumps(conditions, default=str)))


def _launch(config: TrainConfig) -> dict[str, Any]:
    """Describe the engine, the ranks, the device and the precision.

    It decides the step time and the rounding, and under sharding the random initial weights too.
    """
    launch: dict[str, Any] = {"engine": "DDP" if cluster.size() > 1 else "no engine", "ranks": cluster.size()}
    with accelerator_for(config) as accelerator:
        on_gpu = accelerator.device.type == "cuda"
        launch["device"] = torch.cuda.get_device_name() if on_gpu else f"CPU ({platform.machine()})"
        launch["precision"] = "bf16" if accelerator.mixed_precision == "bf16" else "fp32"
        if plugin := accelerator.state.deepspeed_plugin:
            launch |= {"engine": f"ZeRO-{plugin.zero_stage}", "zero": plugin.deepspeed_config["zero_optimization"]}
        elif parse_flag_from_env("ACCELERATE_USE_FSDP"):
            launch |= {"engine": "FSDP2", "replicas": os.environ.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", "1")}
    return launch


def _contents(config: TrainConfig) -> dict[str, Any]:
    """Fingerprint the model, the tokenizer and the data, to which the options only point."""
    tokenizer = load_tokenizer(config.data)
    model = identify_model(config.model, describe_model(config, tokenizer))
    data = [f"{each.fingerprint} {fingerprint.of_array(each.validation)}" for each in open_sources(config, tokenizer)]
    return {"model": model, "content of the tokenizer": tokenizer.fingerprint, "content of the data": data}


def require_conditions(folder: Path, conditions: dict[str, Any]) -> None:
    """Record the conditions, or refuse a folder that has runs under others."""
    path = folder / CONDITIONS
    kept = [*folder.glob(f"{RUNS}/*/result.json"), *folder.glob(f"{RUNS}/*/checkpoints/*/manifest.json")]
    if not kept:
        write_json(path, conditions)
    elif not path.exists():
        raise ConfigError(f"{folder} has runs, but no {CONDITIONS} to say how they were made: use another output_dir")
    elif changed := changes.differences(_placeless(_recorded(path, conditions)), _placeless(conditions)):
        raise ConfigError(
            f"the runs in {folder} were made under other conditions ({'; '.join(changed.values())}): "
            "change that back, or use another output_dir"
        )


def _recorded(path: Path, conditions: dict[str, Any]) -> dict[str, Any]:
    defaults = dotted({"train": changes.default_options()})
    return {name: value for name, value in defaults.items() if name in conditions} | json.loads(path.read_bytes())


def _placeless(conditions: dict[str, Any]) -> dict[str, Any]:
    sources = [
        {name: value for name, value in source.items() if f"train.data.{name}" not in _PLACES}
        for source in conditions["train.data.sources"]
    ]
    return {name: value for name, value in conditions.items() if name not in _PLACES} | {"train.data.sources": sources}


def vocabulary_size(conditions: dict[str, Any]) -> int:
    return conditions.get("model.text_config.vocab_size") or conditions["model.vocab_size"]


def run_name(config: TrainConfig, own_steps: int | None = None) -> str:
    """Name a run's folder by its settings and its optimizer's code.

    A label is no part of it, so renaming an optimizer trains nothing again.
    """
    optimizer = config.optimizer
    digest = fingerprint.of_value([asdict(optimizer), config.seed, own_steps, _source_of(optimizer.name)])
    kind = re.split(r"\W", optimizer.name)[-1]
    return f"{kind}-lr{optimizer.lr:g}-seed{config.seed}-{digest}"


def _source_of(name: str) -> str | None:
    """Fingerprint an optimizer's code, which may be edited between two runs of a study."""
    kinds = [kind for kind in pkgutil.resolve_name(SHORT_NAMES.get(name, name)).__mro__ if kind is not object]
    if name in SHORT_NAMES and KernelOptimizer not in kinds:
        return None  # torch's version is among the conditions
    files = [Path(file) for file in map(inspect.getsourcefile, kinds) if file]
    if KernelOptimizer in kinds:
        package = Path(inspect.getfile(KernelOptimizer)).parents[1]
        files += sorted(file for folder in _OPTIMIZER_CODE for file in (package / folder).rglob("*.py"))
    return fingerprint.of_files(files)


def write_json(path: Path, value: object) -> None:
    """Write a file atomically, so that it is whole or absent."""
    partial = path.with_suffix(".partial")
    write_synced(partial, json.dumps(value, indent=2).encode())
    partial.replace(path)
