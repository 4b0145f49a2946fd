"""What has changed between a checkpoint's run and the one that resumes it."""

import json
from dataclasses import asdict
from typing import Any, Protocol

from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import identify_model
from sharded_sf.pretrain.output import same_place
from sharded_sf.pretrain.report import dotted

Settings = dict[str, Any]

# Options that decide the course of training, and not only how long it lasts or what it reports.
_OPTIONS_THAT_CHANGE_TRAINING = (
    "optimizer.",
    "resume_from",
    "skip_batches",
    "max_grad_norm",
    "batch_",
    "mask_documents",
    "new_phase",
)
_ORIGINS = "origins"  # never compared: they only explain a difference in content


class RunDescription(Protocol):
    """What identifies a run. A `Run` has these, and a dry run has them without building the model."""

    config: TrainConfig
    tokenizer: Tokenizer
    description: Any
    optimizer: Any

    @property
    def data(self) -> Mixture | None:
        """The data, unless it is on the hub and has not been opened."""


def _as_saved(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def options_of(config: TrainConfig) -> Settings:
    return _as_saved(dotted(asdict(config)))


def identity_of(run: RunDescription) -> dict[str, Settings]:
    """Return what the run trains and on what, told by content."""
    sources, shares = (run.data.sources, run.data.shares.tolist()) if run.data else ([], [])
    data: Settings = {"sources": len(run.config.data.mix), "context": run.config.context, "seed": run.config.seed}
    for number, (source, share) in enumerate(zip(sources, shares, strict=True), 1):
        data[f"content of source {number}"] = source.fingerprint
        data[f"share of source {number}"] = round(share, 12)
    optimizer = type(run.optimizer)
    identity = {
        "tokenizer": {"size": run.tokenizer.size, "content": run.tokenizer.fingerprint},
        "model": identify_model(run.config.model, run.description),
        "optimizer": {"class": f"{optimizer.__module__.partition('.')[0]}.{optimizer.__name__}"},
        "data": data,
        _ORIGINS: {f"source {number}": each.origin for number, each in enumerate(sources, 1)},
    }
    return _as_saved(identity)


def differences(saved: Settings, live: Settings) -> dict[str, str]:
    names = [name for name in saved | live if saved.get(name) != live.get(name)]
    return {name: f"{name}: {saved.get(name, 'unset')} -> {live.get(name, 'unset')}" for name in names}


def default_options() -> Settings:
    """Return the values that stand for options in a record which was written before they existed."""
    return options_of(TrainConfig())


def changes_course(saved_options: Settings, config: TrainConfig) -> bool:
    changed = differences(default_options() | saved_options, options_of(config))
    if goes_back_to_the_same(saved_options, config):
        changed.pop("resume_from", None)
    return any(name.startswith(_OPTIONS_THAT_CHANGE_TRAINING) for name in changed)


def goes_back_to_the_same(saved_options: Settings, config: TrainConfig) -> bool:
    """Tell whether `resume_from` names what it named then, however it is spelt."""
    saved, live = saved_options.get("resume_from"), config.resume_from
    return bool(saved and live and same_place(saved, live))


def check_identity(
    saved: dict[str, Settings], live: dict[str, Settings], saved_options: Settings, config: TrainConfig
) -> bool:
    """Refuse to resume another run. Returns whether the data is new, which only a new phase allows."""
    for aspect in ("tokenizer", "model", "optimizer", "data"):
        # A setting that only one side has came or went with a release of `transformers`.
        shared = {name: value for name, value in saved[aspect].items() if name in live[aspect]}
        changed = differences(shared, {name: live[aspect][name] for name in shared})
        if not changed:
            continue
        causes, remedy = list(changed.values()), "use another output_dir"
        if aspect == "optimizer":
            remedy = f"name the checkpoint with resume_from to change optimizer, or {remedy}"
        if aspect == "data":
            if config.new_phase:
                return True
            causes = _data_options_changed(saved_options, config) + causes
            for name, origin in live[_ORIGINS].items():
                if f"content of {name}" in changed:
                    causes.append(f"{name} was {saved.get(_ORIGINS, {}).get(name, 'not recorded')} and is {origin}")
            remedy = f"change that back, pass --new_phase true to go on with it, or {remedy}"
        raise ConfigError(f"the {aspect} is not the checkpoint's ({'; '.join(causes)}): {remedy}")
    return False


def _data_options_changed(saved_options: Settings, config: TrainConfig) -> list[str]:
    changed = differences(saved_options, options_of(config))
    if "data.validation_tokens" in changed:
        changed["data.validation_tokens"] += ", which decides what is held out of training"
    return [change for name, change in changed.items() if name.startswith("data.")]
