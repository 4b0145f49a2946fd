"""Building any optimizer from the options, and its learning rate at each step."""

import inspect
import math
import pkgutil
from collections.abc import Iterable
from typing import Any

import torch

from sharded_sf.optim import RefinedSFAdamW
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import whole_shape

SHORT_NAMES = {
    "RefinedSFAdamW": "sharded_sf.RefinedSFAdamW",
    "AdamW": "torch.optim.AdamW",
    "Sophia": "sharded_sf.Sophia",
    "SophiaGPlus": "sharded_sf.SophiaGPlus",
    "StableAdamW": "sharded_sf.StableAdamW",
}


def build_optimizer(parameters: Iterable[torch.Tensor], config: TrainConfig) -> torch.optim.Optimizer:
    options = config.optimizer
    kind = _optimizer_class(options.name)
    arguments: dict[str, Any] = {"lr": options.lr, **options.kwargs}
    if options.betas is not None:
        arguments["betas"] = tuple(options.betas)
    accepted = inspect.signature(kind).parameters
    if "weight_decay" in accepted or options.weight_decay:
        arguments["weight_decay"] = options.weight_decay
    if "tokens_per_step" in accepted:
        arguments.setdefault("tokens_per_step", config.batch_tokens)
    if kind is torch.optim.AdamW and "foreach" not in arguments:
        arguments.setdefault("fused", True)

    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if _is_matrix(parameter)]},
        {"params": [parameter for parameter in trained if not _is_matrix(parameter)], "weight_decay": 0.0},
    ]
    try:
        return kind([group for group in groups if group["params"]], **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the optimizer {options.name}: {error}") from None


def _optimizer_class(name: str) -> Any:
    try:
        kind = pkgutil.resolve_name(SHORT_NAMES.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"optimizer.name {name} is neither one of {', '.join(SHORT_NAMES)} nor an import path ({error})"
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise ConfigError(f"optimizer.name {name} is not a subclass of torch.optim.Optimizer")
    if hasattr(kind, "eval") and not issubclass(kind, RefinedSFAdamW):
        raise ConfigError(
            f"{name} has modes of its own, so it would be validated and exported at the wrong weights: "
            "for the original Schedule-Free AdamW, set optimizer.kwargs.decoupling_c to null"
        )
    return kind


def _is_matrix(parameter: torch.Tensor) -> bool:
    return len(whole_shape(parameter)) >= 2


def hyperparameters(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each group's values of what the constructor takes, or passes on to its base classes."""
    kinds = [kind for kind in type(optimizer).__mro__ if issubclass(kind, torch.optim.Optimizer)]
    names = {name for kind in kinds for name in inspect.signature(kind).parameters} - {"params"}
    return [{name: group[name] for name in names & group.keys()} for group in optimizer.param_groups]


def missing_state(loaded: torch.optim.Optimizer, config: TrainConfig, device: torch.device) -> str | None:
    """The state that the options need and the loaded settings never made. Tried on one small matrix."""
    if isinstance(loaded, RefinedSFAdamW):
        return None  # its loader converts between the kinds of storage
    weight = torch.nn.Parameter(torch.ones(2, 2, device=device))
    optimizer = build_optimizer([weight], config)
    try:
        for settings in (hyperparameters(loaded)[0], hyperparameters(optimizer)[0]):
            optimizer.param_groups[0].update(settings)
            weight.grad = torch.ones_like(weight)
            optimizer.step()
    except KeyError as error:
        return str(error)
    return None


def learning_rate(config: TrainConfig, step: int, last_step: int | None) -> float:
    """The rate of a step, counted from 1. The optimizer's own warm-up is never used."""
    options = config.optimizer
    if step <= options.warmup_steps:
        return options.lr * step / options.warmup_steps
    if options.schedule == "constant" or last_step is None:
        return options.lr
    elapsed = (step - 1 - options.warmup_steps) / (last_step - options.warmup_steps)
    return options.lr * (1 + math.cos(math.pi * elapsed)) / 2
