"""An optimizer is given only tensors. It finds their model by watching which modules are called."""

import sys
import warnings
import weakref
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from sharded_sf.engines.wrappers import optimizers_in, parameters_of


class ModelSearch:
    """While it is on, it tells the optimizer of each outermost module that holds one of its trainable weights.

    Attributes:
        given: the weights that the optimizer was given, which an engine may since have replaced in its groups.
        has_all: whether the modules found hold all of them.
        needs_eager: whether a module must be reported before it computes, even if that breaks a compiled graph.
    """

    def __init__(self, optimizer: Any) -> None:
        self.given = WeakIdKeyDictionary()
        self.has_all = self.needs_eager = False
        self._optimizer, self._optimizer_name = weakref.ref(optimizer), type(optimizer).__name__
        self._judged, self._found_weights = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._traced: list[weakref.ref[Module]] = []
        self._hook: Any = None
        self._has_stepped = False

    @property
    def is_on(self) -> bool:
        return self._hook is not None

    def start(self) -> None:
        if self._hook is None:
            # torch warns that a global hook is called once more for a compiled model, which is harmless here.
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            self._judged.clear()
            self._hook = register_module_forward_pre_hook(self._before_forward)

    def start_if_incomplete(self) -> None:
        if not self.has_all:
            self.start()

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def finish_with(self, model: Module) -> None:
        """Stop, now that all the weights are accounted for. A bare model may yet be wrapped by DeepSpeed, though."""
        self.has_all = True
        engine = getattr(self._optimizer(), "engine", None)
        if not ("deepspeed" in sys.modules and engine and model is engine.module and not engine.sharded):
            self.stop()

    def finish_at_step(self) -> None:
        while self._traced:
            if (module := self._traced.pop(0)()) is not None:
                self._judge(module)
        self._has_stepped = True
        self.stop()

    def outlive_optimizer(self) -> None:
        """A stack that swaps in its own optimizer drops ours. So watch on, until the weights are used or freed."""
        if self._has_stepped or not self.given or "deepspeed" not in sys.modules:
            self.stop()
        elif self.is_on:
            weakref.finalize(next(iter(self.given)), self.stop)

    def _before_forward(self, module: Module, _: Any) -> None:
        if torch.compiler.is_compiling() and not self.needs_eager:
            _note_while_tracing(self, module)
        else:
            self._judge(module)

    @torch.compiler.disable(reason="after a load, call sharded_sf.attach(model, optimizer) before a full graph runs")
    def _judge(self, module: Module) -> None:
        if module in self._judged:
            return
        self._judged.update((part, True) for part in module.modules())
        optimizer = self._optimizer()
        stepped = {*self.given, *(parameters_of(optimizer) if optimizer else ())}
        held = [param for param in module.parameters() if param.requires_grad and param in stepped]
        if not held or self._is_trained_by_another(module, optimizer):
            return
        if optimizer is None:
            self.stop()
            return
        self._found_weights.update((param, True) for param in held)
        optimizer.found_model(module)
        trainable = (param for param in parameters_of(optimizer) if param.requires_grad)
        if optimizer.engine.owns_groups or all(param in self._found_weights for param in trainable):
            self.finish_with(module)

    def _is_trained_by_another(self, module: Module, optimizer: Any) -> bool:
        """Whether DeepSpeed steps these weights with another optimizer. Raises if that was not the user's doing."""
        if "deepspeed" not in sys.modules:
            return False
        from sharded_sf.engines import deepspeed

        engine = deepspeed.find_engine(module)
        stepping = optimizers_in(engine.optimizer) if engine is not None else []
        if not stepping or optimizer in stepping:
            return False
        self.stop()
        if not self._has_stepped and not hasattr(stepping[0], "found_model"):
            raise deepspeed.swapped_optimizer(engine, self._optimizer_name)
        if optimizer is not None:
            optimizer.leave_model()
        return True


@torch.compiler.assume_constant_result
def _note_while_tracing(search: ModelSearch, module: Module) -> bool:
    """torch.compile runs this once, as it traces, and leaves it out of the graph."""
    search._traced.append(weakref.ref(module))
    return True
