"""From a study's list of optimizers, with their grids, to the variants that it compares."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from itertools import product
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from sharded_sf.pretrain.config import OptimizerConfig
from sharded_sf.pretrain.errors import ConfigError

_BETAS = ("beta1", "beta2")
_OPTIONS = {each.name for each in fields(OptimizerConfig)}


@dataclass(frozen=True)
class Variant:
    """One optimizer with all of its settings, but for a learning rate that is still to be searched."""

    family: str  # the label of its entry
    optimizer: OptimizerConfig
    point: dict[str, Any] = field(default_factory=dict)  # its place in the entry's grid
    steps: int | None = None  # if it stops before the study's other runs, as a schedule tuned for that point does
    learning_rates: tuple[float, ...] = ()  # its own search, in place of the study's

    @property
    def settings(self) -> list[str]:
        return [f"{name}={shown(name, value)}" for name, value in self.point.items()]

    @property
    def label(self) -> str:
        return " ".join([self.family, *self.settings])


def shown(name: str, value: Any) -> str:
    if name == "decoupling_c" and value is None:
        return "original"
    return value if isinstance(value, str) else json.dumps(value)


def expand(entries: list[dict], shared: OptimizerConfig, *, searched: bool, limit: int) -> list[Variant]:
    """Turn the study's entries into one variant for each point of each grid.

    `searched` says that the study picks the learning rate. More than `limit` variants are refused.
    """
    variants: list[Variant] = []
    for number, entry in enumerate(entries, 1):
        try:
            variants += _variants_of(dict(entry), shared, searched, limit - len(variants))
        except (ConfigError, ArgumentError) as error:
            raise ConfigError(f"optimizer {number} of the study: {error}") from None
    for label, count in Counter(variant.label for variant in variants).items():
        if count > 1:
            raise ConfigError(f"{count} optimizers are called {label!r}: give each its own label and grid values")
    return variants


def _variants_of(entry: dict[str, Any], shared: OptimizerConfig, searched: bool, room: int) -> Iterator[Variant]:
    if "name" not in entry:
        raise ConfigError("it needs a name, such as AdamW or an import path")
    family, grid = entry.pop("label", entry["name"]), entry.pop("grid", {})
    if not (isinstance(family, str) and family.strip() and family.isprintable()):
        raise ConfigError(f"its label must be one line of text, not {family!r}; put a number in quotes")
    if not (isinstance(grid, dict) and all(isinstance(values, list) and values for values in grid.values())):
        raise ConfigError("its grid must give each setting a list of values, such as {beta1: [0.9, 0.95]}")
    if math.prod(map(len, grid.values())) > room:
        raise ConfigError("the study has too many runs: make its grids smaller")
    steps, rates = entry.pop("steps", None), entry.pop("learning_rates", [])
    if not (steps is None or (type(steps) is int and steps > 0)):
        raise ConfigError(f"its steps must be a whole number above 0, not {steps!r}")
    check_rates(rates)
    if (searched or rates) and "lr" in {*entry, *grid}:
        raise ConfigError("it sets lr, but learning_rates has its rate searched")

    own = _parse(asdict(shared) | entry)
    if twice := grid.keys() & {*entry, *(entry.get("kwargs") or ())}:
        raise ConfigError(f"it sets {min(twice)} both in its grid and beside it")
    own.kwargs = shared.kwargs | own.kwargs
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        yield Variant(family, _at(point, own), point, steps, tuple(rates))


def check_rates(rates: Any) -> None:
    are_numbers = isinstance(rates, list) and all(type(rate) in (int, float) for rate in rates)
    if not are_numbers or len(set(rates)) < len(rates) or not all(0 < rate < math.inf for rate in rates):
        raise ConfigError(f"learning_rates must be different positive numbers, not {rates}")


def _at(point: dict[str, Any], optimizer: OptimizerConfig) -> OptimizerConfig:
    """Return the optimizer's options at one point of a grid.

    A grid's setting is an option of the trainer's optimizer, one of its betas, or a keyword argument.
    """
    options = asdict(optimizer)
    for name, value in point.items():
        if name in _BETAS:
            if len(options["betas"] or ()) <= _BETAS.index(name):
                raise ConfigError(f"a grid over {name} needs betas, to take the other from")
            options["betas"] = list(options["betas"])
            options["betas"][_BETAS.index(name)] = value
        elif name in _OPTIONS:
            options[name] = value
        else:
            options["kwargs"][name] = value
    return _parse(options)


def _parse(options: dict[str, Any]) -> OptimizerConfig:
    parsed = _parser().parse_object(options)
    return OptimizerConfig(**{name: parsed[name] for name in _OPTIONS})


@cache
def _parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(OptimizerConfig)
    return parser
