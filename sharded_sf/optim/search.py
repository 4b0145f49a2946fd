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


class _GlobalHook:
    """One hook on all modules serves every search.

    Only a start, a stop or a forward pass changes it. The garbage collector must not: torch.compile fails if hooks
    change while it traces.
    """

    def __init__(self) -> None:
        self.searches: list[ModelSearch] = []
        self.needs_eager = False  # whether some search must hear of a module before that computes
        self.lacks_a_model = False  # whether some search has weights left to account for
        self._handle: Any = None

    def add(self, search: "ModelSearch") -> None:
        # torch warns that a global hook is called once more for a compiled model, which is harmless here.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self.searches.append(search)
        self.lacks_a_model = True
        self._unregister()  # a new registration makes torch.compile trace again, for this search to see
        self._handle = register_module_forward_pre_hook(self._before_forward)

    def tidy(self) -> None:
        self.searches = [search for search in self.searches if search.is_on and search.is_still_needed()]
        self.needs_eager = any(search.needs_eager for search in self.searches)
        self.lacks_a_model = any(not search.awaits_only_deepspeed for search in self.searches)
        if not self.searches:
            self._unregister()

    def _unregister(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def _before_forward(self, module: Module, args: tuple[Any, ...]) -> None:
        if self.needs_eager or not torch.compiler.is_compiling():
            self._report(module, args)
        elif self.lacks_a_model:  # a note ties the graph to this very module, so that each block would compile its own
            _note_while_tracing(module)

    @torch.compiler.disable(reason="after a load, call sharded_sf.attach(model, optimizer) before a full graph runs")
    def _report(self, module: Module, args: tuple[Any, ...]) -> None:
        for search in self.searches:
            search.judge(module, args)
            search.stop_before_compiled_training(module)
        self.tidy()


_HOOK = _GlobalHook()


@torch.compiler.assume_constant_result
def _note_while_tracing(module: Module) -> bool:
    """Take note of a module that is being compiled.

    torch.compile runs this once, as it traces, and leaves it out of the graph.
    """
    for search in _HOOK.searches:
        search.traced.append(weakref.ref(module))
    return True


def _is_compiled(module: Module) -> bool:
    """Tell whether `module.compile()` or `torch.compile` made this module.

    Without these private names, blocks compile once more.
    """
    return getattr(module, "_compiled_call_impl", None) is not None or hasattr(module, "_orig_mod")


class ModelSearch:
    """Tells an optimizer of each outermost module that is called and holds one of its trainable weights.

    Attributes:
        optimizer: a weak reference to it.
        given: the weights that the optimizer was given, which an engine may since have replaced in its groups.
        needs_eager: whether a module must be reported before it computes, even if that breaks a compiled graph.
        traced: modules that ran inside compiled code. They are reported at the next step.
    """

    def __init__(self, optimizer: Any) -> None:
        self.given = WeakIdKeyDictionary()
        self.is_on = self.needs_eager = self.awaits_only_deepspeed = self._has_news = False
        self.traced: list[weakref.ref[Module]] = []
        self.optimizer, self._optimizer_name = weakref.ref(optimizer), type(optimizer).__name__
        self._judged, self._called_weights = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.has_stepped = False

    def start(self) -> None:
        if not self.is_on:
            self.is_on, self.awaits_only_deepspeed = True, False
            self._judged.clear()
            _HOOK.add(self)

    def look_for(self, weights: list[torch.Tensor]) -> None:
        """Search for the module of weights that take their first step.

        If they were frozen until now, it was passed over.
        """
        if self.has_stepped and self.has_seen_a_call and not all(map(self.was_called, weights)):
            self.start()

    @property
    def has_seen_a_call(self) -> bool:
        return len(self._called_weights) > 0

    def was_called(self, weight: torch.Tensor) -> bool:
        """Tell whether a module that holds this weight has been seen in a forward pass."""
        return weight in self._called_weights

    def stop(self) -> None:
        self.is_on = False
        _HOOK.tidy()

    def is_still_needed(self) -> bool:
        """Tell whether the search must go on.

        A stack that swaps in its own optimizer drops ours. So watch on, until the weights are used or freed.
        """
        may_be_swapped = not self.has_stepped and "deepspeed" in sys.modules and len(self.given) > 0
        return self.optimizer() is not None or may_be_swapped

    def expect_switch(self, expected: bool) -> None:
        """Say whether loaded state is waiting for the model, which must then be found before it computes."""
        self.needs_eager = expected
        _HOOK.tidy()

    def finish_with(self, model: Module) -> None:
        """Stop, now that all the weights are accounted for. A bare model may yet be wrapped by DeepSpeed, though."""
        engine = getattr(self.optimizer(), "engine", None)
        if "deepspeed" in sys.modules and engine and model is engine.module and not engine.sharded:
            self.awaits_only_deepspeed = True
            _HOOK.tidy()
        else:
            self.stop()

    def stop_before_compiled_training(self, module: Module) -> None:
        """End the search before compiled blocks take their first pass with gradients.

        Blocks that were compiled under the global hook would compile again once it is gone.
        """
        engine = getattr(self.optimizer(), "engine", None)
        is_trained_bare = self.awaits_only_deepspeed and engine and module is engine.module and torch.is_grad_enabled()
        if is_trained_bare and any(map(_is_compiled, module.modules())):
            self.stop()

    def review_at_step(self) -> bool:
        """Go on only for weights that have neither a module nor a gradient, as the head of a later task.

        Returns whether anything has been found since the last step.
        """
        while self.traced:
            if (module := self.traced.pop(0)()) is not None:
                self.judge(module, None)
        optimizer: Any = self.optimizer()
        unplaced = (
            weight for weight in parameters_of(optimizer) if weight.requires_grad and not self.was_called(weight)
        )
        is_waiting = any(weight.grad is None and not optimizer.state.get(weight, {}).get("step") for weight in unplaced)
        self.needs_eager = False
        if not (is_waiting and self.has_seen_a_call):
            self.stop()
        has_news, self._has_news = self._has_news, False
        return has_news

    def judge(self, module: Module, args: tuple[Any, ...] | None) -> None:
        if not self.is_on or module in self._judged or isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
            return
        self._judged.update((part, True) for part in module.modules())
        optimizer = self.optimizer()
        stepped = {*self.given, *(parameters_of(optimizer) if optimizer else ())}
        held = [param for param in module.parameters() if param.requires_grad and param in stepped]
        if not held or self._is_trained_by_another(module, optimizer):
            return
        if optimizer is None:
            self.stop()
            return
        self._called_weights.update((param, True) for param in module.parameters())
        self._has_news = True
        optimizer.found_model(module, args)
        trainable = (param for param in parameters_of(optimizer) if param.requires_grad)
        if optimizer.engine.owns_groups or all(param in self._called_weights for param in trainable):
            self.finish_with(module)

    def _is_trained_by_another(self, module: Module, optimizer: Any) -> bool:
        """Tell whether DeepSpeed steps these weights with another optimizer.

        Raises if that was not the user's doing.
        """
        if "deepspeed" not in sys.modules:
            return False
        from sharded_sf.engines import deepspeed

        engine = deepspeed.find_engine(module)
        stepping = optimizers_in(engine.optimizer) if engine is not None else []
        if not stepping or optimizer in stepping:
            return False
        self.stop()
        if not self.has_stepped and not hasattr(stepping[0], "found_model"):
            raise deepspeed.swapped_optimizer(engine, self._optimizer_name)
        if optimizer is not None:
            optimizer.leave_model()
        return True
