"""What has changed between a checkpoint's run and the one that resumes it."""

import json
from dataclasses import asdict
from typing import Any

from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import identify_model
from sharded_sf.pretrain.report import dotted
from sharded_sf.pretrain.run import Run

Settings = dict[str, Any]

# Options that decide the course of training, and not only how long it lasts or what it reports.
_COURSE = ("optimizer.", "resume_from", "skip_batches", "max_grad_norm", "batch_tokens", "new_phase")


def _as_saved(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def options_of(config: TrainConfig) -> Settings:
    return _as_saved(dotted(asdict(config)))


def identity_of(run: Run) -> dict[str, Settings]:
    """What the run trains and on what, told by content."""
    data: Settings = {"sources": len(run.data.sources), "context": run.config.context, "seed": run.config.seed}
    for number, (source, share) in enumerate(zip(run.data.sources, run.data.shares, strict=True), 1):
        data[f"content of source {number}"] = source.fingerprint
        data[f"share of source {number}"] = round(share, 12)
    optimizer = type(run.optimizer)
    identity = {
        "tokenizer": {"size": run.tokenizer.size, "content": run.tokenizer.fingerprint},
        "model": identify_model(run.config.model, run.description),
        "optimizer": {"class": f"{optimizer.__module__.partition('.')[0]}.{optimizer.__name__}"},
        "data": data,
    }
    return _as_saved(identity)


def differences(saved: Settings, live: Settings) -> dict[str, str]:
    names = [name for name in saved | live if saved.get(name) != live.get(name)]
    return {name: f"{name}: {saved.get(name, 'unset')} -> {live.get(name, 'unset')}" for name in names}


def changes_course(saved_options: Settings, config: TrainConfig) -> bool:
    return any(name.startswith(_COURSE) for name in differences(saved_options, options_of(config)))


def check_identity(saved: dict[str, Settings], live: dict[str, Settings], *, new_phase: bool) -> bool:
    """Refuse to resume another run. Returns whether the data is new, which only a new phase allows."""
    for aspect in live:
        # A setting that only one side has came or went with a release of `transformers`.
        shared = {name: value for name, value in saved[aspect].items() if name in live[aspect]}
        changed = differences(shared, {name: live[aspect][name] for name in shared})
        if not changed:
            continue
        if aspect == "data" and new_phase:
            return True
        remedy = "pass --new_phase true to go on with it, or use" if aspect == "data" else "use"
        raise ConfigError(
            f"the {aspect} is not the checkpoint's ({'; '.join(changed.values())}): {remedy} another output_dir"
        )
    return False
