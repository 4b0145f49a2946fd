"""What all Schedule-Free optimizers share: the average, and the ways in which a user asks for x or y."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import xxhash
from torch.optim.optimizer import ParamsT

from sharded_sf.engines.names import bare_module
from sharded_sf.engines.wrappers import checked_optimizers_in, parameters_of
from sharded_sf.optim import successors
from sharded_sf.optim.base import CountersAndScalars, KernelOptimizer
from sharded_sf.optim.entries import WeightEntry
from sharded_sf.optim.hooks import ModelHooks
from sharded_sf.optim.hyperparameters import Default, check_hyperparameters
from sharded_sf.optim.modes import Modes
from sharded_sf.optim.saved_state import SAVE_NOTES, ScheduleFreeState
from sharded_sf.optim.storage import STORAGES
from sharded_sf.optim.work import Cohort, StepWork
from sharded_sf.rules import averaging
from sharded_sf.rules.adam import ADAM
from sharded_sf.rules.direction import Direction
from sharded_sf.rules.points import Point

AVERAGING_DEFAULTS: dict[str, Any] = {
    "betas": (0.95, 0.99),
    "weight_decay": Default(0.0),
    "warmup_steps": 0,
    "decoupling_c": 100.0,
    "storage": "full",
    "r": 0.0,
    "weight_lr_power": 2.0,
}


class ScheduleFree(KernelOptimizer):
    """The base of a Schedule-Free method. A subclass sets `DIRECTION`, and passes its options to this constructor.

    The averaging's own options, which `RefinedSFAdamW` describes, are `lr` and those in `AVERAGING_DEFAULTS`.

    Attributes:
        averaging_weight: the last step's c.
        options_left_out: the options that the user did not give, and that a stack may fill in.
        expects_decay: set it to True to hear nothing about a rate that decays.
    """

    COUNTERS: ClassVar[dict[str, Any]] = averaging.Counters()._asdict()
    DIRECTION: ClassVar[Direction]

    def __init__(self, params: ParamsT, **options: Any) -> None:
        options = AVERAGING_DEFAULTS | options
        self.options_left_out = {name for name, value in options.items() if isinstance(value, Default)}
        options |= {name: float(options[name]) for name in self.options_left_out}
        if self.DIRECTION is not ADAM:  # whose groups name no method
            options["method"] = self.DIRECTION.method
        check_hyperparameters(options)
        self.averaging_weight, self.expects_decay = 0.0, False
        self.modes, self._follow = Modes(STORAGES[options["storage"]](), {}), True
        super().__init__(params, options)
        self._take_over()

    def _start_watching(self) -> None:
        super()._start_watching()
        self.modes.state = self.state
        self.hooks = ModelHooks(self.modes, self.search)
        self._last_rates: dict[int, float] = {}
        successors.enrol(self.hooks)

    def __del__(self) -> None:
        """Leave x in the model. Where ranks must switch together, the next optimizer does that instead."""
        engine = self.engine if "hooks" in vars(self) else None  # a stack's wrapper may be a subclass of ours
        if engine and not engine.switches_together and not sys.is_finalizing():
            if engine.optimizer is self:
                self.hooks.hand_over()
            else:  # the garbage collector has cleared weak references. It can run anywhere, even inside a trace.
                self.hooks.is_orphaned = True

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model switches to x too, and the two must agree in whichever order they are made.
        self.before_weights_are_read()
        own = "modes", "averaging_weight", "options_left_out", "expects_decay", "_follow"
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    # What the user calls.

    @property
    def training(self) -> bool:
        """False while `eval()` or `averaged` holds the weights at x."""
        return self.modes.held is not Point.X

    def train(self) -> None:
        """Put y in the model, and let it switch by itself again."""
        if self.hooks.has_left:
            self._return_to_model()
        self._switch(Point.Y, hold=None)

    def eval(self) -> None:
        """Put x in the model, and hold it there until `train()`."""
        self._switch(Point.X, hold=Point.X)

    def restart_average(self) -> None:
        """Forget how long x has been averaged, for a new phase of training. Nothing else changes."""
        for state in filter(None, self.state.values()):
            state["weight_sum"] = 0.0

    def reset(self) -> None:
        """Start afresh from the weights as they are."""
        self.saved_state().clear()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.modes.forget_zeroed_gradients()

    @contextmanager
    def holding(self, point: Point) -> Iterator[None]:
        """Inside this block, forward passes compute with `point`. Afterwards the mode is as it was."""
        held = self.modes.held
        back = held or self.modes.point or (Point.X if self._follow else Point.Y)
        self._switch(point, hold=point)
        try:
            yield
        except BaseException:
            if self.engine and self.engine.switches_together:  # the others may not come, so leave it to the next pass
                self.modes.hold(held)
            else:
                self._switch(back, hold=held)
            raise
        self._switch(back, hold=held)

    def _switch(self, point: Point, hold: Point | None) -> None:
        if point is not self.modes.shows and self.modes.started and not self.hooks.has_left:
            if self.modes.point is None and self.search.is_on and self.lacks_engine():
                pass  # just after a load. The first forward pass will show the engine, and switch.
            else:
                self.require_engine("eval()" if point is Point.X else "train()")
                self.modes.show(point)
        self.modes.hold(hold)

    # Following the model.

    @property
    def is_averaging(self) -> bool:
        return self.modes.started and not self.hooks.has_left

    def add_model(self, model: torch.nn.Module, *, is_called: bool = False) -> None:
        super().add_model(model)
        self.modes.engine = self.engine
        if self._follow and not self.hooks.has_left:
            self.hooks.follow(model, is_called=is_called)

    def found_model(self, model: torch.nn.Module, args: tuple[Any, ...] | None) -> None:
        self.add_model(model, is_called=True)
        if args is not None and (self._follow or self.modes.point is None):  # hooks that are added now miss this pass
            self.hooks.before_forward(bare_module(model), args)

    def set_following(self, follow: bool) -> None:
        if self.hooks.are_on and not follow:
            self._switch(self.modes.held or Point.Y, hold=self.modes.held)
            self.hooks.remove()
        self._follow = follow
        if follow:
            for model in self.attachment.models:
                self.add_model(model)

    def before_weights_are_read(self) -> None:
        """Put x in the weights as the model's hooks do, for a reader that goes past them."""
        if self.hooks.are_on:
            self.modes.before_weights_are_read()

    def leave_model(self) -> None:
        self.hooks.leave()

    def _take_over(self) -> None:
        successors.take_over(self.search.given, by=[self])

    def _return_to_model(self) -> None:
        self._take_over()
        self.hooks.has_left = False
        self.set_following(self._follow)
        self.search.start()

    def _check_weights(self) -> None:
        is_first_step = self._needs_engine is None
        super()._check_weights()
        self.modes.engine = self.engine
        successors.check_steps_again()
        self.hooks.review([p for p in parameters_of(self) if p.grad is not None or self.state.get(p, {}).get("step")])
        if not (is_first_step and self._follow):
            return
        if self.engine is None and any(isinstance(param, torch.nn.Parameter) for param in parameters_of(self)):
            _warn_on_rank_0(
                "No module that holds the optimizer's weights has been called, so they will not show x by themselves. "
                "Call sharded_sf.attach(model, optimizer), or evaluate and save inside sharded_sf.averaged(optimizer)."
            )
        elif self.engine and not (self.modes.gradient_wanted or self.search.has_seen_a_call):
            self.search.start()  # training calls only parts of the attached model

    # State, and the step.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group.update(SAVE_NOTES)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group["storage"] != self.defaults["storage"]:
            raise ValueError("storage is one choice for the whole optimizer; a group cannot have its own")

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return self.modes.storage.live_slots(dtype, self.DIRECTION.slots_for(group))

    def allocate(self, param: torch.Tensor, group: Mapping[str, Any]) -> None:
        super().allocate(param, group)
        self.state[param].update(self.modes.storage.placeholders)

    def saved_state(self) -> ScheduleFreeState:
        return ScheduleFreeState(self)

    def before_closure(self) -> None:
        if self.hooks.are_on and self.modes.held is None:  # Lightning's whole training pass is in the closure
            self.modes.show(Point.Y)

    def prepare_step(self) -> None:
        if self.hooks.has_left:
            raise RuntimeError(
                "another optimizer has taken these weights over, so this one left x in them. Call train() to go on "
                "with this one, or sharded_sf.attach(model, optimizer, follow=False) at the start to use both in turn."
            )
        super().prepare_step()
        self.modes.before_step(
            lambda: any(weight.grad is not None for weight in (*self.search.given, *parameters_of(self)))
        )

    def _update(self, work: StepWork) -> None:
        if any(cohort["step"] == 0 for cohort in work.cohorts):
            entries = [WeightEntry(param, self.state[param]) for param in work.params]
            self.modes.storage.start([entry for entry in entries if not entry.state["step"]])
        self._launch_step(work)
        self.modes.after_step()
        self.hooks.after_write()

    def _launch_step(self, work: StepWork) -> None:
        storage = self.modes.storage
        self._launch(storage.step_kernel(self.DIRECTION), work, self._advance, by_piece=storage.stochastic)

    def _directions(self) -> list[Direction]:
        """Return the directions whose coefficients `_launch_step` needs."""
        return [self.DIRECTION]

    def _advance(self, cohort: Cohort) -> CountersAndScalars:
        group = cohort.group
        if "initial_lr" in group and not self.expects_decay:  # it has a scheduler
            self._mention_decay(group)
        counters, rate, k = averaging.advance(group, averaging.Counters(*[cohort[name] for name in self.COUNTERS]))
        self.averaging_weight = k.c
        seed = xxhash.xxh32_intdigest(counters.step.to_bytes(8, "little")) - 2**31
        scalars = {**k._asdict(), "seed": seed}
        for direction in self._directions():
            scalars |= direction.coefficients(group, counters.step, rate)._asdict()
        return counters._asdict(), scalars

    def _mention_decay(self, group: dict[str, Any]) -> None:
        last, self._last_rates[id(group)] = self._last_rates.get(id(group), 0.0), float(group["lr"])
        if group["lr"] < last:
            self.expects_decay = True
            _warn_on_rank_0(
                f"A scheduler is lowering {type(self).__name__}'s rate, which was {last:g}, "
                "but Schedule-Free needs no decay. Under Trainer, callbacks=[sharded_sf.hf.ScheduleFreeCallback()] "
                "keeps the rate constant, and passes on Trainer's learning_rate."
            )


def _warn_on_rank_0(message: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        logging.getLogger(__name__).warning(message)


def averaged(optimizer: Any) -> AbstractContextManager[None]:
    """Inside this block the weights are x, whatever the model does. Afterwards the mode is as it was.

    Evaluations and saves see x without it. It is for code that reads the parameters directly, evaluates with
    gradients on, or looks on one rank alone under ZeRO or FSDP1. Every rank must enter the block.

    Args:
        optimizer: an optimizer, a stack's wrapper or container of them, or a list. Any without an average is ignored.
    """
    return _holding(optimizer, Point.X)


def unaveraged(optimizer: Any) -> AbstractContextManager[None]:
    """Make the forward passes inside this block compute with y, even in eval mode.

    Args:
        optimizer: as for `averaged`.
    """
    return _holding(optimizer, Point.Y)


@contextmanager
def _holding(wrapper: Any, point: Point) -> Iterator[None]:
    with ExitStack() as blocks:
        for optimizer in checked_optimizers_in(wrapper):
            if isinstance(optimizer, ScheduleFree):
                blocks.enter_context(optimizer.holding(point))
            elif hasattr(optimizer, "eval"):
                raise TypeError(f"{type(optimizer).__name__} has modes of its own, and is not one of sharded_sf's")
        yield
