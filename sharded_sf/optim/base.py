"""What our optimizers share: groups, state, and the way from `step()` to a kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from sharded_sf.engines.base import Engine
from sharded_sf.engines.fsdp1 import fit_state_dicts
from sharded_sf.engines.replicated import is_flattened
from sharded_sf.engines.wrappers import parameters_of
from sharded_sf.kernels import ElementRun, Launcher
from sharded_sf.kernels.element import Function
from sharded_sf.kernels.table import upload
from sharded_sf.optim import state_dicts
from sharded_sf.optim.attachment import Attachment
from sharded_sf.optim.entries import WeightEntry, local, new_slot
from sharded_sf.optim.hyperparameters import check_hyperparameters
from sharded_sf.optim.saved_state import KernelState
from sharded_sf.optim.search import ModelSearch
from sharded_sf.optim.work import Cohort, StepWork, describe, with_gradients

CountersAndScalars = tuple[Mapping[str, Any], Mapping[str, float]]  # a cohort's new counters, and its step's scalars


class KernelOptimizer(torch.optim.Optimizer):
    """An optimizer whose step is a function of one element. Subclasses give `_slots` and `_update`."""

    COUNTERS: ClassVar[dict[str, Any]] = {"step": 0}  # each entry's own, on the host, as they start

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        check_hyperparameters(defaults)
        self._start_detached()
        super().__init__(params, defaults)
        self._start_watching()

    def _start_detached(self) -> None:
        self.attachment, self.search = Attachment(), ModelSearch(self)
        self._launcher = Launcher()
        self._grad_scale = 1.0
        self._counters_before: list[tuple[Cohort, dict[str, Any]]] | None = None  # inside `stepping_only_if`
        self._copies: Mapping[torch.Tensor, torch.Tensor] = {}
        self._needs_engine: bool | None = None  # None until a step has checked the weights

    def _start_watching(self) -> None:
        fit_state_dicts(self)
        self.search.start()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "given": [p for p in parameters_of(self) if p in self.search.given]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        given = state.pop("given", None)  # only in a copy; `load_state_dict` comes here too
        super().__setstate__(state)
        if given is not None:
            self._start_detached()
            self.search.given.update((param, True) for param in given)
            self._start_watching()

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Return the state that a weight of this type has in this group. It starts as zeros."""
        raise NotImplementedError

    def _update(self, work: StepWork) -> None:
        """Update the weights of `work`, by calling `_launch`."""
        raise NotImplementedError

    # Groups and state.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.engine is not None and self.engine.owns_groups:
            raise RuntimeError("a group cannot be added once the engine has partitioned the optimizer")
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self.search.given.update((param, True) for param in param_group["params"])
        if self.state:  # training has begun, and the new weights may be in another module
            self.search.start()

    def _check_group(self, group: dict[str, Any]) -> None:
        check_hyperparameters(group)
        if len(set(map(id, group["params"]))) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group")
        for param in group["params"]:
            if param.is_complex():
                raise TypeError(f"{describe(param, group)} is complex; only real parameters are supported")

    def allocate(self, param: torch.Tensor, group: Mapping[str, Any]) -> None:
        """Give a parameter whatever state it lacks."""
        slots, state = self._slots(group, param.dtype), WeightEntry(param, self.state[param]).live_state()
        with torch.inference_mode(False):
            state.update({slot: new_slot(param, dtype) for slot, dtype in slots.items() if slot not in state})
        state.update({name: start for name, start in self.COUNTERS.items() if name not in state})

    def allocate_all(self, engine: Engine) -> None:
        for shard in engine.shards():
            if shard.tensor.requires_grad and shard.group is not None:
                self.allocate(shard.tensor, self.param_groups[shard.group])

    def saved_state(self) -> KernelState:
        """Return the view of the state through which `state_dict()` and checkpoints read and write it."""
        return KernelState(self)

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(state_dicts.export_entries, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as torch does, but copy the state and keep its own types."""
        with state_dicts.importing_entries(self):
            super().load_state_dict(state_dict)

    # The model and its engine.

    @property
    def engine(self) -> Engine | None:
        return self.attachment.engine

    def add_model(self, model: torch.nn.Module) -> None:
        """Take note of a module that holds some of the weights."""
        before = self.engine
        self.attachment.add(model, self)
        if self.engine and self.engine is not before:
            self._launcher.forget()
            if self.engine.owns_groups:  # ZeRO looks for state after its first group's step, and not again
                self.allocate_all(self.engine)

    def found_model(self, model: torch.nn.Module, args: tuple[Any, ...] | None) -> None:
        """Take note of a module that is being called. With `args`, its forward pass is about to begin."""
        self.add_model(model)

    def set_following(self, follow: bool) -> None:
        """Turn the automatic switches between x and y on or off. An optimizer with no average has none."""

    def leave_model(self) -> None:
        """Let go of the model, which another optimizer trains from now on."""

    def has_foreign_weights(self) -> bool:
        """Tell whether an engine has put plain tensors of its own in the groups, as DeepSpeed does."""
        params = parameters_of(self)
        foreign = [param for param in params if param not in self.search.given and not isinstance(param, DTensor)]
        return not params or bool(foreign and not (self.engine and set(self.engine.module.parameters()) >= {*foreign}))

    def lacks_engine(self) -> bool:
        """Tell whether the weights are spread over ranks in a way that is not yet known."""
        if self.engine is not None or self._needs_engine is False:
            return False
        return self.has_foreign_weights() or any(isinstance(p, DTensor) or is_flattened(p) for p in parameters_of(self))

    def require_engine(self, action: str) -> None:
        if self.lacks_engine():
            raise _attach_needed(action)

    def _check_weights(self) -> None:
        """Raise if the weights are not the ones that the state and the engine are for."""
        self.attachment.refresh(self)
        self._launcher.forget()
        if not (self.engine and self.engine.owns_groups):
            if self.has_foreign_weights():
                raise _attach_needed("step()")
            params = set(parameters_of(self))
            orphans = (state.get("step") and param not in params for param, state in self.state.items())
            if any(param not in self.search.given for param in params) and any(orphans):
                raise _weights_replaced()
        self._needs_engine = self.lacks_engine()

    # The step.

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None and self._is_probe():
            return self._allocate_for_gradients()
        loss = None
        if closure:
            self.before_closure()
            with torch.enable_grad():
                loss = closure()
        if (self.search.is_on and self.search.review_at_step()) or self._needs_engine is None:
            self._check_weights()
        self.prepare_step()
        with torch.no_grad():
            works = self._gather()
            if not self._is_called_off(works):
                for work in works:
                    self._update(work)
        self.search.has_stepped = True
        if not works and self.engine and not self.engine.sharded:
            self.engine.check_unchanged()
            if set(self.engine.module.parameters()).isdisjoint(parameters_of(self)):
                raise _weights_replaced()
        return loss

    def before_closure(self) -> None:
        """Prepare the weights for a closure that is about to take a gradient."""

    def prepare_step(self) -> None:
        """Raise if a step would be wrong now."""

    @contextmanager
    def fusing(self, grad_scale: float, copies: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """Inside this block, a step scales the gradients as it reads them, and also writes each weight to its copy."""
        self._grad_scale, self._copies = grad_scale, copies
        try:
            yield
        finally:
            self._grad_scale, self._copies = 1.0, {}

    @contextmanager
    def stepping_only_if(self, gate: torch.Tensor) -> Iterator[Callable[[], None]]:
        """Inside, a step changes no tensor if the boolean `gate` is false, and the host does not wait to find out.

        The counters advance all the same. If the gate turns out to have been false, call the function that this yields,
        before the optimizer is stepped, switched or saved.
        """
        earlier: list[tuple[Cohort, dict[str, Any]]] = []

        def take_back() -> None:
            for cohort, counters in reversed(earlier):
                cohort.set_counters(counters)

        self._launcher.gate, self._counters_before = gate, earlier
        try:
            yield take_back
        finally:
            self._launcher.gate = self._counters_before = None

    def _is_called_off(self, works: list[StepWork]) -> bool:
        """Tell whether the gate of `stepping_only_if` cancels this step on the host.

        A weight's first step does more than run a kernel, so there the host does look at the gate.
        """
        gate = self._launcher.gate
        return gate is not None and any(cohort["step"] == 0 for work in works for cohort in work.cohorts) and not gate

    def _count_step(self, cohort: Cohort, counters: Mapping[str, Any]) -> None:
        if self._counters_before is not None:
            self._counters_before.append((cohort, {name: cohort[name] for name in counters}))
        cohort.set_counters(counters)

    def _is_probe(self) -> bool:
        """Tell whether this is a step on zero gradients that is only meant to make state appear.

        torch.distributed.checkpoint takes one at lr 0, and DeepSpeed's stage 0 one at the real rate as it starts.
        """
        has_rate = any(group["lr"] for group in self.param_groups)
        # Under ZeRO, one rank's gradient can be zero in a real step, and t must not differ between ranks.
        if (has_rate and self.state) or (self.engine and self.engine.owns_groups):
            return False
        params = [param for param in parameters_of(self) if param.grad is not None]
        if not params or any(map(self.state.get, params)) or (has_rate and not self.has_foreign_weights()):
            return False
        return not any(param.grad.is_sparse or local(param.grad).any() for param in params)

    def _allocate_for_gradients(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.allocate(param, group)

    def _gather(self) -> list[StepWork]:
        lots = []
        for group in self.param_groups:  # whatever can raise does so before any state changes
            for params, grads in with_gradients(group):
                dtype = params[0].dtype
                (self._check_group if dtype.is_complex else check_hyperparameters)(group)
                lots.append((group, params, grads, self._slots(group, dtype)))
        works: dict[tuple[str, ...], StepWork] = defaultdict(StepWork)
        for group, params, grads, slots in lots:
            states = list(map(self.state.__getitem__, params))
            try:
                columns = {slot: list(map(itemgetter(slot), states)) for slot in slots}
            except KeyError:
                self.search.look_for(params)
                self._check_weights()
                for param in params:
                    self.allocate(param, group)
                columns = {slot: list(map(itemgetter(slot), states)) for slot in slots}
            columns = {"weight": params, "grad": grads, **columns}
            if self._copies:
                columns["copy"] = [self._copies[param] for param in params]
            works[tuple(columns)].add(group, params, columns, states, tuple(self.COUNTERS))
        return list(works.values())

    def _launch(
        self,
        function: Function,
        work: StepWork,
        advance: Callable[[Cohort], CountersAndScalars],
        *,
        by_piece: bool = False,
        factors: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Run `function` on `work`, then advance the counters. `by_piece` makes each piece a run of its own."""
        advances = [advance(cohort) for cohort in work.cohorts]
        scalars = [{**scalars, "grad_scale": self._grad_scale} for _, scalars in advances]
        runs = (lambda: [self._runs(param) for param in work.params]) if by_piece else None
        totals = self._launcher.run(function, work.columns, scalars, work.cohort_of, runs=runs, factors=factors)
        for cohort, (counters, _) in zip(work.cohorts, advances, strict=True):
            self._count_step(cohort, counters)
        return totals

    def _tensor_means(self, work: StepWork, sums: torch.Tensor | None) -> torch.Tensor:
        """Return, for each piece, the mean over its whole tensor on all ranks, from the sums of a launch by piece."""
        assert sums is not None
        shares = []
        for param in work.params:
            shard = self.attachment.shards.get(param) if self.engine and self.engine.sharded else None
            sizes = [math.prod(span.piece.shape) for span in shard.spans] if shard else [param.numel()]
            shares += [1 / max(1, size) / (shard.replicas if shard else 1) for size in sizes]
        means = sums * upload(np.array(shares, dtype=str(sums.dtype).removeprefix("torch.")), sums.device)
        return self.engine.sum_over_shards(means) if self.engine else means  # every rank lists the same pieces

    def _runs(self, param: torch.Tensor) -> list[ElementRun]:
        if shard := self.attachment.shards.get(param):
            return [ElementRun(span.offset, span.piece.numel, span.piece.position) for span in shard.spans]
        return [ElementRun(0, local(param).numel(), 0)]


def _attach_needed(action: str) -> RuntimeError:
    return RuntimeError(
        f"an engine holds this optimizer's weights, and no forward pass has shown which, so {action} needs "
        "sharded_sf.attach(model, optimizer). Call it once, on every rank, with the model that the engine returned."
    )


def _weights_replaced() -> RuntimeError:
    return RuntimeError(
        "the model's parameters were replaced after the optimizer had state for them, as by FSDP or by "
        "load_state_dict(assign=True), and that state would be lost. Make the optimizer, or load it, afterwards."
    )
