"""The hooks by which a model tells an optimizer's `Modes` that something looks at it, or wants a gradient."""

import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.utils.hooks import RemovableHandle

from sharded_sf.engines.names import bare_module, wrapper_chain
from sharded_sf.optim import switch_guards
from sharded_sf.optim.modes import Modes
from sharded_sf.optim.unhooked import UnhookedWeights
from sharded_sf.rules.points import Point

_FOLLOWERS = "_sharded_sf_hooks"  # the attribute in which a module lists the `ModelHooks` that are on it
_COMPILED_SWITCH = (
    "sharded_sf switches the weights between x and y here, which cannot be part of a graph. With fullgraph=True, "
    "wrap the model in torch.compile(model), or evaluate and save inside `with sharded_sf.averaged(optimizer):`"
)


class ModelHooks:
    """The hooks that one optimizer keeps on its model.

    Every part of a model has the hooks on state dicts. A forward hook costs time, so only its roots have that.

    A root is an outermost module that training calls. An evaluation may enter anywhere else, as `generate` does
    under peft. So `eval()` on a root puts a forward hook on each part, until the next pass or switch.
    """

    def __init__(self, modes: Modes | None, search: Any = None) -> None:
        self._modes, self.search = modes, search
        self.has_left = False  # whether the weights have passed to another optimizer
        self.is_orphaned = False  # whether the optimizer is gone, so that the next event should be the last
        self._state_hooks: dict[int, tuple[Module, list[RemovableHandle]]] = {}  # by the module's id
        self._root_hooks: dict[int, RemovableHandle] = {}
        self._part_hooks: list[RemovableHandle] = []
        self._load_prefixes: dict[int, str] = {}
        self._unhooked = UnhookedWeights()
        self._sample: switch_guards.WeightSample | None = None
        self._trained: list[torch.Tensor] = []  # the weights in the model that have stepped

    def __reduce__(self) -> tuple[Any, ...]:
        """Give inactive hooks to the copy of a module that copies itself without `__getstate__`."""
        return ModelHooks, (None,)

    @property
    def are_on(self) -> bool:
        return bool(self._state_hooks)

    def averages_any(self, weights: set[torch.Tensor]) -> bool:
        if not self._modes or not self._modes.started or self.has_left:
            return False
        return not (weights.isdisjoint(self.search.given) and weights.isdisjoint(self._modes.state))

    def is_base_of(self, weights: set[torch.Tensor]) -> bool:
        """Whether the trained weights are all frozen now, and these have been added to their model, as an adapter's."""
        if not (self._modes and self._modes.started and self._modes.engine and self.are_on):
            return False
        added = (part for part in self._modes.engine.module.modules() if id(part) not in self._state_hooks)
        is_frozen = not any(weight.requires_grad for weight in self.search.given)
        return is_frozen and any(not weights.isdisjoint(part.parameters(recurse=False)) for part in added)

    def hand_over(self) -> None:
        """Leave x in the model, for whatever comes next. Weights that the user has overwritten stay as they are."""
        if self._modes and self.are_on:
            if not (self._modes.shows is Point.Y and self._sample and self._sample.is_overwritten()):
                self._modes.before_weights_are_read()
            self.leave()

    def leave(self) -> None:
        assert self._modes is not None
        self.has_left = True
        self.remove()
        self._modes.stop_watching_gradients()

    def follow(self, root: Module, *, is_called: bool) -> None:
        """Hook a root. If it is known to be called, it takes the place of earlier roots that are parts of it."""
        assert self._modes is not None
        self._modes.after_switch = self.after_write
        for module in root.modules():
            if id(module) not in self._state_hooks and not isinstance(module, torch.jit.ScriptModule):
                self._hook_state_dicts(module)
        wrappers = {id(module): module for module in wrapper_chain(root)}
        if is_called:
            for key in (set(map(id, root.modules())) & self._root_hooks.keys()) - wrappers.keys():
                self._root_hooks.pop(key).remove()
        bare = bare_module(root)
        for key in wrappers.keys() - self._root_hooks.keys():
            if wrappers[key] is root or wrappers[key] is bare:  # users call either
                self._root_hooks[key] = wrappers[key].register_forward_pre_hook(
                    partial(self._before_root, bare), prepend=True
                )
        most = len(list(bare.parameters())) / 2
        for module in bare.modules():  # also the model inside a wrapper that we do not know, such as peft's
            if id(module) in self._state_hooks and (module is bare or len(list(module.parameters())) > most):
                vars(module).setdefault("train", MethodType(_train, module))

    def review(self, stepped: list[torch.Tensor]) -> None:
        """Take note of the weights that are about to be stepped, when there may be new ones among them."""
        engine = self._modes.engine if self._modes else None
        if not (engine and self.are_on and stepped) or engine.owns_groups or engine.switches_together:
            return
        unhooked = [weight for weight in stepped if not self.search.was_called(weight)]
        self._unhooked.watch(unhooked if self.search.has_seen_a_call else [], self._before_read)
        self._sample = switch_guards.WeightSample(stepped)
        self._sample.take()
        present = set() if engine.sharded else set(engine.module.parameters())
        self._trained = [weight for weight in stepped if weight in present]

    def after_write(self) -> None:
        """Take note that the optimizer has written the weights, in a step or a switch."""
        self._unhook_parts()
        self._unhooked.mark()
        if self._sample:
            self._sample.take()

    def remove(self) -> None:
        assert self._modes is not None
        self._modes.after_switch = None  # or the cycle would keep the state alive
        self._unhooked.watch([], self._before_read)
        self._sample = None
        self._unhook_parts()
        while self._root_hooks:
            self._root_hooks.popitem()[1].remove()
        while self._state_hooks:
            module, handles = self._state_hooks.popitem()[1]
            for handle in handles:
                handle.remove()
            vars(module)[_FOLLOWERS].remove(self)
            if not vars(module)[_FOLLOWERS]:
                _drop_our_attributes(vars(module))

    def _hook_state_dicts(self, module: Module) -> None:
        handles = [
            module.register_state_dict_pre_hook(self._before_read),
            module.register_load_state_dict_pre_hook(self._before_load),
            module.register_load_state_dict_post_hook(self._after_load),
        ]
        for handle in handles[:2]:  # FSDP's own hooks gather the weights, so ours go first
            handle.hooks_dict_ref().move_to_end(handle.id, last=False)
        self._state_hooks[id(module)] = module, handles
        vars(module).setdefault(_FOLLOWERS, []).append(self)
        vars(module).setdefault("__getstate__", MethodType(_state_for_a_copy, module))
        if not hasattr(type(module), "__prepare_scriptable__"):
            vars(module).setdefault("__prepare_scriptable__", MethodType(_without_hooks, module))

    def before_forward(self, bare: Module, args: tuple[Any, ...]) -> None:
        """Put x or y in the weights, whichever this forward pass needs.

        This runs at every pass, and torch.compile may trace it. Without a switch it must not break the graph.
        """
        modes = self._modes
        if not modes:
            return
        if not torch.compiler.is_compiling():
            if self.is_orphaned:
                return self.hand_over()
            if self._part_hooks:
                self._unhook_parts()
        wanted = modes.wanted_in_pass(evaluating=not bare.training, inputs=args)  # a wrapper's own flag can be stale
        if wanted is not None and wanted is not modes.shows and modes.started:
            self._switch_for_pass(wanted)
        return None

    @torch.compiler.disable(reason=_COMPILED_SWITCH)
    def _switch_for_pass(self, wanted: Point) -> None:
        assert self._modes is not None
        if wanted is Point.X:
            self._before_read()
        elif torch.jit.is_tracing():
            return  # what is traced at x is meant for shipping, even with gradients on
        elif self._modes.held is None and self._unhooked.may_be_in_a_graph():
            raise RuntimeError(
                "a weight of a module that is never called, such as a LightningModule's own, may have been used "
                "while it showed x. Call optimizer.train() before each batch: in Lightning, in on_train_batch_start."
            )
        self._modes.show(wanted)

    def _before_root(self, bare: Module, _: Module, args: tuple[Any, ...]) -> None:
        if self._modes and torch.compiler.is_exporting():
            return switch_guards.check_not_traced() if self._modes.started and self._modes.shows is Point.Y else None
        return self.before_forward(bare, args)

    def _before_part(self, module: Module, args: tuple[Any, ...]) -> None:
        if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
            self._before_root(bare_module(module), module, args)

    def _on_eval(self) -> None:
        if not (self._modes and self._modes.started) or self._modes.shows is Point.X or self._part_hooks:
            return
        if self._unhooked.weights and self._modes.held is None:  # they may be used before any module is called
            self._before_read()
            return
        parts = (module for key, (module, _) in self._state_hooks.items() if key not in self._root_hooks)
        self._part_hooks = [part.register_forward_pre_hook(self._before_part, prepend=True) for part in parts]

    def _unhook_parts(self) -> None:
        while self._part_hooks:
            self._part_hooks.pop().remove()

    def _before_read(self, *_: Any) -> None:
        modes = self._modes
        if not modes:
            return
        if modes.shows is Point.Y and modes.started and modes.engine:
            switch_guards.check_not_traced()
            modes.engine.check_unchanged()
            switch_guards.check_not_merged(modes.engine.module, self._trained)
            if self._sample and self._sample.is_overwritten():
                switch_guards.refuse_overwritten()
        modes.before_weights_are_read()

    def _before_load(self, module: Module, state_dict: Any, prefix: str, *_: Any) -> None:
        if self._modes:
            if self._modes.shows is Point.Y and self._modes.started:
                # To broadcast a state dict, torch fills the parameters first, and then "loads" them into themselves.
                filled = (key for key, value in state_dict.items() if isinstance(value, Parameter))
                state_dict.update({key: state_dict[key].detach().clone() for key in filled})
            with self._unhooked.keeping_what_was_loaded():
                self._modes.before_model_load()
            self._load_prefixes[id(module)] = prefix

    def _after_load(self, module: Module, keys: Any) -> None:
        """Refuse a load that has left some of the trained weights out.

        Trainer loads its best model with strict=False, and only warns if the names on disk do not match.
        """
        modes, prefix = self._modes, self._load_prefixes.pop(id(module), "")
        if not (modes and modes.started and id(module) in self._root_hooks and keys.unexpected_keys):
            return
        missing = set(keys.missing_keys)
        names: dict[torch.Tensor, list[str]] = {}
        for name, param in module.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
            if param.requires_grad:
                names.setdefault(param, []).append(name)
        if left_out := [aliases[0] for aliases in names.values() if missing.issuperset(aliases)]:
            raise RuntimeError(
                f"the model was loaded only in part, and now mixes two sets of weights: the state dict lacks "
                f"{left_out[0]}, and has {keys.unexpected_keys[0]}, which the model lacks. Where transformers uses "
                "other names on disk, as for GPT-NeoX and Mixtral, load with from_pretrained or "
                "sharded_sf.load_weights. To load only a part on purpose, leave out the keys that the model lacks."
            )

    def _handle_ids(self, module: Module) -> set[int]:
        _, handles = self._state_hooks.get(id(module), (module, []))
        root_hook = [self._root_hooks[id(module)]] if id(module) in self._root_hooks else []
        return {handle.id for handle in (*handles, *root_hook, *self._part_hooks)}


# torch has no hook for `train`, for copies or for TorchScript, so a followed module gets these as attributes.


def _train(module: Module, mode: bool = True) -> Any:
    result = type(module).train(module, mode)
    for hooks in vars(module).get(_FOLLOWERS, ()):
        hooks._unhook_parts() if mode else hooks._on_eval()
    return result


def _state_for_a_copy(module: Module) -> Any:
    """Return a module's state for a pickle or a deep copy: with x in the weights, and none of our hooks."""
    ours: set[int] = set()
    for hooks in vars(module).get(_FOLLOWERS, ()):
        hooks._before_read()
        ours |= hooks._handle_ids(module)
    state = type(module).__getstate__(module)
    if isinstance(state, dict):
        state = dict(state)
        _drop_our_attributes(state)
        for name, table in state.items():
            if name.endswith("_hooks") and isinstance(table, dict):
                state[name] = type(table)((key, hook) for key, hook in table.items() if key not in ours)
    return state


def _without_hooks(module: Module) -> Module:
    """Return a copy that shares the tensors but not our hooks, which TorchScript cannot compile."""
    for hooks in vars(module).get(_FOLLOWERS, ()):
        hooks._before_read()
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def _drop_our_attributes(attributes: dict[str, Any]) -> None:
    attributes.pop(_FOLLOWERS, None)
    for name, function in (
        ("train", _train),
        ("__getstate__", _state_for_a_copy),
        ("__prepare_scriptable__", _without_hooks),
    ):
        if getattr(attributes.get(name), "__func__", None) is function:
            del attributes[name]
