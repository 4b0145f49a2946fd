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
from torch.utils.weak import WeakIdKeyDictionary

from sharded_sf.kernels import Launcher, Run
from sharded_sf.kernels.element import Function
from sharded_sf.kernels.table import upload
from sharded_sf.optim import state_dicts
from sharded_sf.optim.engine import Engine, Shard
from sharded_sf.optim.entries import Entry, local, new_slot
from sharded_sf.optim.hyperparameters import check_hyperparameters
from sharded_sf.optim.work import Cohort, Work, describe, with_gradients

Advance = tuple[Mapping[str, Any], Mapping[str, float]]  # a cohort's new counters, and its step's scalars


class KernelOptimizer(torch.optim.Optimizer):
    """An optimizer whose step is a function of one element. Subclasses give `_slots` and `_update`."""

    COUNTERS: ClassVar[dict[str, Any]] = {"step": 0}  # each entry's own, on the host, as they start
    engine: Engine | None  # set by `attach`
    _shards: dict[torch.Tensor, Shard]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        check_hyperparameters(defaults)
        self._start_detached([])
        super().__init__(params, defaults)

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        """The state that a weight of this type has in this group. It starts as zeros."""
        raise NotImplementedError

    def _update(self, work: Work) -> None:
        """Step, through `_launch`."""
        raise NotImplementedError

    def check_can_step(self) -> None:
        """Raise if a step would be wrong now."""

    def _export(self, entries: list[Entry]) -> list[dict[str, Any]]:
        """The entries as `state_dict()` shows them."""
        return [entry.state for entry in entries]

    def _import(self, param: torch.Tensor, saved: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
        """A state entry made from one of a `state_dict()`, whose group is `group`. Changes nothing."""
        return state_dicts.copy_entry(self, param, saved, self._slots(group, param.dtype))

    def _loaded(self) -> None:
        """Called when `load_state_dict` has replaced the state."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.engine is not None and self.engine.owns_groups:
            raise RuntimeError("a group cannot be added once the engine has partitioned the optimizer")
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self._given.update((param, True) for param in param_group["params"])
        if self.engine is not None:
            self.bind(self.engine)

    def _check_group(self, group: dict[str, Any]) -> None:
        check_hyperparameters(group)
        if len(set(map(id, group["params"]))) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group")
        for param in group["params"]:
            if param.is_complex():
                raise TypeError(f"{describe(param, group)} is complex; only real parameters are supported")

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.state and closure is None and self._is_probe():
            return self._allocate_trainable()
        self.check_can_step()
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for work in self._gather():
                self._update(work)
        return loss

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(state_dicts.export_entries, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but the state keeps its own types, and is copied."""
        with state_dicts.importing_entries(self):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "given": [param for param in self._params() if param in self._given],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "given" in state:  # a copy; `load_state_dict` comes here too
            self._start_detached(state.pop("given"))
        super().__setstate__(state)

    def bind(self, engine: Engine) -> None:
        """The optimizer's half of `attach`."""
        shards = engine.shards()
        wanted = [shard for shard in shards if shard.tensor.requires_grad and shard.group is not None]
        for shard in wanted:
            self.allocate(shard.tensor, self.param_groups[shard.group or 0])
        self.engine, self._shards = engine, {shard.tensor: shard for shard in shards}
        self._launcher.forget()

    def allocate(self, param: torch.Tensor, group: Mapping[str, Any]) -> None:
        """Give a parameter whatever state it lacks."""
        slots, state = self._slots(group, param.dtype), self.state[param]
        with torch.inference_mode(False):
            state.update({slot: new_slot(param, dtype) for slot, dtype in slots.items() if slot not in state})
        state.update({name: start for name, start in self.COUNTERS.items() if name not in state})

    def clear(self, param: torch.Tensor) -> None:
        """Put a parameter's state back to how `allocate` made it."""
        state = self.state[param]
        for slot in state.keys() - self.COUNTERS.keys():
            local(state[slot]).zero_()
        state.update(self.COUNTERS)

    @contextmanager
    def fusing(self, grad_scale: float, copies: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """Inside, a step scales the gradients as it reads them, and also writes each weight to its copy."""
        self._grad_scale, self._copies = grad_scale, copies
        try:
            yield
        finally:
            self._grad_scale, self._copies = 1.0, {}

    def _start_detached(self, given: list[torch.Tensor]) -> None:
        self.engine, self._shards = None, {}
        self._given = WeakIdKeyDictionary((param, True) for param in given)
        self._launcher = Launcher()
        self._grad_scale, self._copies = 1.0, {}

    def _params(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _entries(self) -> list[Entry]:
        return [Entry(param, state) for param, state in self.state.items() if state]

    def _require_attach(self, action: str) -> None:
        if self.engine is not None:
            return
        params = self._params()
        flattened = ("_is_flat_param", "_fsdp_flattened")
        if not params or any(
            param not in self._given or isinstance(param, DTensor) or any(hasattr(param, a) for a in flattened)
            for param in params
        ):
            raise RuntimeError(
                f"an engine holds this optimizer's weights, so {action} needs sharded_sf.attach(model, optimizer). "
                "Call it once, on every rank, with what the engine returned."
            )

    def _is_probe(self) -> bool:
        """Whether this is the step with lr 0 and zero gradients by which `get_state_dict` makes state appear."""
        if any(group["lr"] for group in self.param_groups):
            return False
        # Not ZeRO's partitions: one rank's can have no gradient in a real step, and t must not differ between ranks.
        params = [param for param in self._params() if param in self._given or isinstance(param, DTensor)]
        grads = [param.grad for param in params if param.grad is not None]
        return bool(grads) and not any(grad.is_sparse or local(grad).any() for grad in grads)

    def _allocate_trainable(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.allocate(param, group)

    def _gather(self) -> list[Work]:
        lots = []
        for group in self.param_groups:  # whatever can raise does so before any state changes
            for params, grads in with_gradients(group):
                dtype = params[0].dtype
                (self._check_group if dtype.is_complex else check_hyperparameters)(group)
                lots.append((group, params, grads, self._slots(group, dtype)))
        works: dict[tuple[str, ...], Work] = defaultdict(Work)
        for group, params, grads, slots in lots:
            states = list(map(self.state.__getitem__, params))
            try:
                columns = {slot: list(map(itemgetter(slot), states)) for slot in slots}
            except KeyError:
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
        work: Work,
        advance: Callable[[Cohort], Advance],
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
            for state in cohort.states:
                state.update(counters)
        return totals

    def _tensor_means(self, work: Work, sums: torch.Tensor | None) -> torch.Tensor:
        """For each piece, the mean over its whole tensor on all ranks, from the totals of a launch by piece."""
        assert sums is not None
        shares = []
        for param in work.params:
            shard = self._shards.get(param) if self.engine and self.engine.sharded else None
            sizes = [math.prod(span.piece.shape) for span in shard.spans] if shard else [param.numel()]
            shares += [1 / max(1, size) / (shard.replicas if shard else 1) for size in sizes]
        means = sums * upload(np.array(shares, dtype=str(sums.dtype).removeprefix("torch.")), sums.device)
        return self.engine.total(means) if self.engine else means  # every rank lists the same pieces

    def _runs(self, param: torch.Tensor) -> list[Run]:
        if param not in self._shards:
            return [Run(0, local(param).numel(), 0)]
        return [Run(span.offset, span.piece.numel, span.piece.position) for span in self._shards[param].spans]


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return optimizer
