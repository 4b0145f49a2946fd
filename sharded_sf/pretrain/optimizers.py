"""Building any optimizer from the options, and its learning rate at each step."""

import inspect
import math
import pkgutil
from collections.abc import Iterable
from typing import Any

import torch

from sharded_sf.optim import ScheduleFree
from sharded_sf.optim.base import KernelOptimizer
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import whole_shape

SHORT_NAMES = {
    "RefinedSFAdamW": "sharded_sf.RefinedSFAdamW",
    "RefinedSFMuon": "sharded_sf.RefinedSFMuon",
    "AdamW": "torch.optim.AdamW",
    "Muon": "sharded_sf.Muon",
    "Sophia": "sharded_sf.Sophia",
    "SophiaGPlus": "sharded_sf.SophiaGPlus",
    "StableAdamW": "sharded_sf.StableAdamW",
}
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
}


def build_optimizer(named_parameters: Iterable[tuple[str, torch.Tensor]], config: TrainConfig) -> torch.optim.Optimizer:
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

    trained = [(name, parameter) for name, parameter in named_parameters if parameter.requires_grad]
    groups = []
    for of_matrices, settings in (True, {}), (False, {"weight_decay": 0.0}):
        if members := {name: parameter for name, parameter in trained if _is_matrix(parameter) == of_matrices}:
            groups.append({"params": list(members.values()), "param_names": list(members), **settings})
    try:
        return kind(groups, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the optimizer {options.name}: {error}") from None


def require_elementwise(config: TrainConfig) -> None:
    """Refuse an optimizer that is not known to treat each element by itself.

    ZeRO hands an optimizer flat partitions. One that needs whole tensors would run, as another algorithm.
    """
    options = config.optimizer
    kind = _optimizer_class(options.name)
    if not (options.elementwise or kind in _ELEMENTWISE or issubclass(kind, KernelOptimizer)):
        raise ConfigError(
            f"ZeRO would give {options.name} flat partitions, not whole tensors, and it is not known to treat each "
            "element by itself. If it does, set optimizer.elementwise to true. If not, use DDP or FSDP2"
        )


def _optimizer_class(name: str) -> Any:
    try:
        kind = pkgutil.resolve_name(SHORT_NAMES.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"optimizer.name {name} is neither one of {', '.join(SHORT_NAMES)} nor an import path ({error})"
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise ConfigError(f"optimizer.name {name} is not a subclass of torch.optim.Optimizer")
    if hasattr(kind, "eval") and not issubclass(kind, ScheduleFree):
        raise ConfigError(
            f"{name} has modes of its own, so it would be validated and exported at the wrong weights: "
            "for the original Schedule-Free AdamW, set optimizer.kwargs.decoupling_c to null"
        )
    return kind


def _is_matrix(parameter: torch.Tensor) -> bool:
    return len(whole_shape(parameter)) >= 2


def hyperparameters(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Return each group's values of what the constructor takes, or passes on to its base classes."""
    kinds = [kind for kind in type(optimizer).__mro__ if issubclass(kind, torch.optim.Optimizer)]
    names = {name for kind in kinds for name in inspect.signature(kind).parameters} - {"params"}
    return [{name: group[name] for name in names & group.keys()} for group in optimizer.param_groups]


def missing_state(loaded: torch.optim.Optimizer, config: TrainConfig, device: torch.device) -> str | None:
    """Return the state that the options need and the loaded settings never made. Tried on one small matrix."""
    if isinstance(loaded, ScheduleFree):
        return None  # its loader converts between the kinds of storage
    weight = torch.nn.Parameter(torch.ones(2, 2, device=device))
    optimizer = build_optimizer([("weight", weight)], config)
    try:
        for settings in (hyperparameters(loaded)[0], hyperparameters(optimizer)[0]):
            optimizer.param_groups[0].update(settings)
            weight.grad = torch.ones_like(weight)
            optimizer.step()
    except KeyError as error:
        return str(error)
    return None


def learning_rate(config: TrainConfig, step: int, last_step: int | None, taken_over_at: int = 0) -> float:
    """Return the rate of a step, counted from 1. The optimizer's own warm-up is never used.

    The warm-up and the schedule begin anew after the step at which this optimizer took the run over.
    """
    options = config.optimizer
    warm_at = taken_over_at + options.warmup_steps
    if step <= warm_at:
        return options.lr * (step - taken_over_at) / options.warmup_steps
    if options.schedule == "constant" or last_step is None:
        return options.lr
    elapsed = (step - 1 - warm_at) / (last_step - warm_at)
    if options.schedule == "cosine":
        return options.lr * (1 + math.cos(math.pi * elapsed)) / 2
    return options.lr * min(1.0, (1 - elapsed) / (options.decay_share if options.schedule == "wsd" else 1))
