"""A model's tensors under its own names, whatever has been wrapped around it or its parts."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import Module

from sharded_sf.foreign_names import WRAPPED_MODULE


def wrapper_chain(model: Module) -> Iterator[Module]:
    """Yield the wrappers around a module from the outside in, and then the module."""
    yield model
    # By class, not by attribute: a model may well have a child of its own that is called "module".
    for kind in type(model).__mro__:
        if kind.__name__ in WRAPPED_MODULE:
            yield from wrapper_chain(getattr(model, WRAPPED_MODULE[kind.__name__]))
            return


def bare_module(model: Module) -> Module:
    return list(wrapper_chain(model))[-1]


def named_modules(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Yield each bare module with the prefix of its tensors' names. A shared module comes once for each name."""
    module = bare_module(model)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, f"{prefix}{name}.")


@dataclass
class TensorNames:
    """The names in a model's `state_dict()`. A shared tensor goes by its first name, and `ties` has the others."""

    parameters: dict[torch.Tensor, str]
    buffers: dict[torch.Tensor, str]
    ties: dict[str, str]

    @classmethod
    def of(cls, model: Module) -> "TensorNames":
        names = cls({}, {}, {})
        for prefix, module in named_modules(model):
            kept = {name: t for name, t in module._buffers.items() if name not in module._non_persistent_buffers_set}
            for found, tensors in (names.parameters, module._parameters), (names.buffers, kept):
                for name, tensor in tensors.items():
                    if tensor is not None and (first := found.setdefault(tensor, prefix + name)) != prefix + name:
                        names.ties[prefix + name] = first
        return names
