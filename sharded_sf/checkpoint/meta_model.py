"""A copy of a running model without its values, which other libraries can examine on one rank alone."""

import copy
from types import MethodType

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module, Parameter

from sharded_sf.checkpoint.live import LiveRun
from sharded_sf.engines.names import bare_module, named_modules


def unsharded_class(module: Module) -> type:
    """Return the module's own class, of which FSDP2 makes a subclass."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def meta_copy(live: LiveRun) -> Module:
    """Copy the model as it was before any engine took it: with whole shapes, and no wrappers or hooks.

    Its tensors are on the meta device. On the running model, even `state_dict()` may wait for the other ranks.
    """
    copies: dict[Module, Module] = {}
    model = _copy_without_tensors(live.engine.module, copies)
    modules = dict(named_modules(live.engine.module))
    for name, ties in live.ties.items():
        tensor = None
        for alias in name, *ties:
            key = alias.rpartition(".")[2]
            if (module := modules.get(alias.removesuffix(key))) is None:
                continue  # the optimizer has it, but the model does not
            # FSDP1 may have left a plain attribute in a parameter's place, and ZeRO-3 reacts to `getattr`.
            original = {**vars(module), **dict(module._parameters.items()), **module._buffers}[key]
            if tensor is None:
                tensor = torch.empty(live.held[name][0].piece.shape, dtype=original.dtype, device="meta")
                tensor = tensor if key in module._buffers else Parameter(tensor, original.requires_grad)
            vars(copies[module]).pop(key, None)
            vars(copies[module])["_buffers" if key in module._buffers else "_parameters"][key] = tensor
    return model


def _copy_without_tensors(module: Module, copies: dict[Module, Module]) -> Module:
    if module not in copies:
        twin: Module = object.__new__(unsharded_class(module))
        copies[module] = twin
        # Its own attributes, but no methods that would act on the original; and torch's as in a new module.
        own = {name: value for name, value in vars(module).items() if not isinstance(value, MethodType)}
        vars(twin).update(own | vars(Module()))
        if "peft_config" in vars(twin):  # peft edits it in passing
            vars(twin)["peft_config"] = copy.deepcopy(module.peft_config)
        twin._parameters, twin._buffers = dict.fromkeys(module._parameters), dict.fromkeys(module._buffers)
        for key, child in module._modules.items():
            twin._modules[key] = None if child is None else _copy_without_tensors(bare_module(child), copies)
    return copies[module]
