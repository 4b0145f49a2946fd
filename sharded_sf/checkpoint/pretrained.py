"""The renaming and conversion that `from_pretrained` does between a folder's tensors and a model's.

The rules are those of `transformers`, which this module imports. They are applied to one weight at a time and
on demand, because `from_pretrained` itself would build the whole model, and under ZeRO-3 partition it.
"""

import copy
import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from sharded_sf.format.errors import CheckpointError, some_of


class DerivedTensor(NamedTuple):
    """A model's tensor that is computed from stored ones, as Mixtral's experts are fused."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    compute: Callable[[], torch.Tensor]


class Correspondence(NamedTuple):
    """How the stored tensors become a model's."""

    sources: dict[str, str | DerivedTensor]  # by the model's name: the stored tensor's name, or a conversion
    unused: list[str]  # stored tensors that the model has no place for, and does not declare obsolete


class _WeightConversion(NamedTuple):
    converter: Any
    inputs: list[tuple[str, str]]  # each stored tensor's name, and the converter's pattern that it matched


def correspond(model: Any, stored: Mapping[str, torch.Tensor], fetch: Callable[[str], torch.Tensor]) -> Correspondence:
    """Find the source of each tensor of a `transformers` model on the meta device.

    Only the shapes and types in `stored` are used. `fetch` gives a stored tensor's values when a conversion is
    computed, from any thread.
    """
    renamed, conversions, unused = _apply_rules(model, stored)

    def convert(target: str, tensor_of: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(conversions[target].converter)
        try:
            for name, pattern in conversions[target].inputs:
                converter.add_tensor(target, name, pattern, partial(tensor_of, name))
            results = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            inputs = some_of(name for name, _ in conversions[target].inputs)
            raise CheckpointError(f"transformers cannot make {target} from {inputs}: {error}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    # Threads read a tensor part by part, and some start on the next while others finish the last.
    recent, turn = lru_cache(maxsize=2)(partial(convert, tensor_of=fetch)), threading.Lock()

    def compute(target: str, name: str) -> torch.Tensor:
        with turn:
            return recent(target)[name]

    sources: dict[str, str | DerivedTensor] = dict(renamed)
    for target in conversions:
        for name, result in convert(target, lambda name: stored[name].to("meta")).items():
            if name in sources:
                raise CheckpointError(f"{name} is stored twice, once in another form")
            sources[name] = DerivedTensor(tuple(result.shape), result.dtype, partial(compute, target, name))
    obsolete = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return Correspondence(sources, [name for name in unused if not any(re.search(old, name) for old in obsolete)])


def _apply_rules(model: Any, stored: Iterable[str]) -> tuple[dict[str, str], dict[str, _WeightConversion], list[str]]:
    """Sort the stored names into those that are renamed, those that are converted, and the rest."""
    rules, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    renamed: dict[str, str] = {}
    conversions: dict[str, _WeightConversion] = {}
    unused = []
    for name in sorted(stored, key=dot_natural_key):  # the order in which experts are stacked
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if target not in own and name in own:
            target, pattern = name, None
        if target not in own:
            unused.append(name)
        elif pattern is not None:
            conversions.setdefault(target, _WeightConversion(converter_of[pattern], [])).inputs.append((name, pattern))
        elif renamed.setdefault(target, name) != name:
            raise CheckpointError(f"both {renamed[target]} and {name} would be loaded as {target}")
    return renamed, conversions, unused


def model_described_in(folder: Path, model_class: Any) -> Any:
    """Build the model of the folder's config.json on the meta device, where it takes no memory."""
    try:
        # The folder's own choice of attention may need a GPU, or fetch a kernel.
        config = model_class.config_class.from_pretrained(folder, local_files_only=True, attn_implementation="eager")
        with torch.device("meta"):
            return model_class(config)
    except Exception as error:  # configs and models share no narrower class
        raise CheckpointError(f"config.json does not describe a {model_class.__name__}: {error}") from error


def warn_of_unused(folder: Path, model: Any, unused: list[str]) -> None:
    if unused:
        message = "%s: left out %s, for which %s has no place, as from_pretrained does"
        logging.getLogger(__name__).warning(message, folder, some_of(unused), type(model).__name__)
