"""The rate, weight decay and schedule of a Schedule-Free optimizer in the Hugging Face `Trainer`."""

import logging
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from accelerate.state import AcceleratorState
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, get_scheduler

from sharded_sf.engines.wrappers import unwrap
from sharded_sf.optim import ScheduleFree

_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay"}  # the optimizer's names, and Trainer's


class ScheduleFreeCallback(TrainerCallback):
    """Keeps Trainer's rate constant, and settles which rate and weight decay are used.

    Either may be given in the `TrainingArguments` or to the optimizer; an argument that has its default value counts
    as not given. Evaluations and saves see x with or without this callback.

    Args:
        allow_decay: keep the linear decay that Trainer has by default. Other schedules are always kept.
    """

    def __init__(self, allow_decay: bool = False) -> None:
        self.allow_decay = allow_decay
        self._optimizer_is_ready_made = self._scheduler_is_ready_made = False

    def on_init_end(self, args: Any, state: Any, control: Any, *, optimizer: Any, lr_scheduler: Any, **_: Any) -> None:
        self._optimizer_is_ready_made, self._scheduler_is_ready_made = optimizer is not None, lr_scheduler is not None
        _deepspeed_config().setdefault("zero_force_ds_cpu_optimizer", False)  # or offload swaps in its own Adam

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, optimizer: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        optimizer, scheduler = _schedule_free(optimizer), getattr(lr_scheduler, "scheduler", lr_scheduler)
        optimizer.expects_decay = True
        optimizer.train()  # after a resume, this checks the weights before Trainer can load a best model over them
        rate_from_args = "lr" in optimizer.options_left_out and not self._optimizer_is_ready_made
        if not optimizer.is_averaging:  # a resumed run has the checkpoint's values
            if state.global_step:
                _log(args, "The checkpoint has no optimizer state, so the average starts afresh from its model.")
            self._settle_weight_decay(args, optimizer)
            _take_rate(args, optimizer, scheduler) if rate_from_args else _keep_rate(args, optimizer)
        if not self._scheduler_is_ready_made and isinstance(scheduler, LambdaLR):
            self._remake_schedule(args, scheduler, state.max_steps, optimizer.defaults["lr"], rate_from_args)
        _check_one_warmup(args, optimizer, state.global_step)
        _mention_unused_arguments(args, optimizer)

    def on_train_end(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        unwrap(optimizer).eval()  # for code that reads the parameters directly, such as peft's merge

    def _settle_weight_decay(self, args: Any, optimizer: ScheduleFree) -> None:
        if "weight_decay" in optimizer.options_left_out:
            _take_weight_decay(args, optimizer)
        elif self._optimizer_is_ready_made:
            _check_agreement(args, "weight_decay", [group["weight_decay"] for group in optimizer.param_groups])
        else:
            _keep_weight_decay(args, optimizer)

    def _remake_schedule(self, args: Any, scheduler: LambdaLR, steps: int, rate: float, rate_from_args: bool) -> None:
        """Replace the schedule that Trainer has made.

        No event comes before Trainer makes its schedule, with its linear decay and for the optimizer's `rate`.
        """
        kind = args.lr_scheduler_type
        trainers_own = _schedule(args, kind, steps, rate)
        if any(
            factor(step) != trainers_own(step) for factor in scheduler.lr_lambdas for step in (0, steps // 2, steps)
        ):
            return  # a subclass of Trainer has made another
        if kind == "linear" and not self.allow_decay:
            kind = "constant_with_warmup"
            _log(
                args,
                "Schedule-Free needs no decay, so Trainer's linear decay is now a constant rate after the warm-up. "
                "ScheduleFreeCallback(allow_decay=True) keeps the decay.",
            )
        factor = _schedule(args, kind, steps, args.learning_rate if rate_from_args else rate)
        scheduler.lr_lambdas = [factor] * len(scheduler.lr_lambdas)
        scheduler.last_epoch -= 1
        with warnings.catch_warnings(action="ignore"):  # that no step of the optimizer came first
            scheduler.step()


def _schedule_free(optimizer: Any) -> ScheduleFree:
    bare = unwrap(optimizer)
    if not isinstance(bare, ScheduleFree):
        raise TypeError(
            f"Trainer would train with {type(bare).__name__}, not a Schedule-Free optimizer. Give it "
            "optimizer_cls_and_kwargs=(sharded_sf.RefinedSFAdamW, {'lr': 2e-3}). Under DeepSpeed, Trainer throws away "
            '`optimizers=`, and CPU offload needs "zero_force_ds_cpu_optimizer": false.'
        )
    return bare


def _deepspeed_config() -> dict[str, Any]:
    plugin = AcceleratorState().deepspeed_plugin
    return plugin.deepspeed_config if plugin else {}


def _schedule(args: Any, kind: str, steps: int, rate: float) -> Callable[[int], float]:
    """Return the factor on the rate at each step, as Trainer would make it."""
    stand_in, warmup = torch.optim.SGD([torch.zeros(())], rate), args.get_warmup_steps(steps)
    made = get_scheduler(kind, stand_in, warmup, steps, args.lr_scheduler_kwargs)
    return made.lr_lambdas[0] if isinstance(made, LambdaLR) else lambda step: math.nan


def _take_rate(args: Any, optimizer: ScheduleFree, scheduler: Any) -> None:
    """Put Trainer's rate in place of the optimizer's default, which the scheduler has already read."""
    default, rate = optimizer.defaults["lr"], args.learning_rate
    if rate == type(args).learning_rate:
        _log(args, f"No rate was given, so training uses Trainer's default, {rate}, not the optimizer's, {default}.")
    for number, group in enumerate(optimizer.param_groups):
        if group.get("initial_lr", group["lr"]) == default:  # or a subclass of Trainer gave the group its own
            group["lr"] = rate * (group["lr"] / default)
            if "initial_lr" in group:
                group["initial_lr"] = rate
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs[number] = rate


def _keep_rate(args: Any, optimizer: ScheduleFree) -> None:
    rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    if "scheduler" in _deepspeed_config():  # it sets the rate by itself
        rates = [optimizer.defaults["lr"]]
    _check_agreement(args, "lr", rates)
    if args.learning_rate not in rates:
        _log(
            args,
            f"Training with the optimizer's lr={rates[0]}, not learning_rate={args.learning_rate}: "
            "that is Trainer's default, and so counts as not given.",
        )


def _take_weight_decay(args: Any, optimizer: ScheduleFree) -> None:
    """Put Trainer's weight decay into the groups, unless the user has chosen one for them."""
    groups, default = optimizer.param_groups, optimizer.defaults["weight_decay"]
    if args.weight_decay and all(group["weight_decay"] == default for group in groups):
        for group in groups:
            group["weight_decay"] = args.weight_decay
    decays = [group["weight_decay"] for group in groups]
    _check_agreement(args, "weight_decay", decays)
    if default and default not in decays and max(decays) == args.weight_decay:
        _log(args, f"Training with Trainer's weight_decay={args.weight_decay}, not the optimizer's default, {default}.")


def _keep_weight_decay(args: Any, optimizer: ScheduleFree) -> None:
    groups, own = optimizer.param_groups, optimizer.defaults["weight_decay"]
    _check_agreement(args, "weight_decay", [own])
    if own and not any(group["weight_decay"] for group in groups):  # Trainer has put its default 0 over it
        if len(groups) > 2:
            raise ValueError("give weight_decay in the TrainingArguments: only Trainer knows which groups decay")
        groups[0]["weight_decay"] = own


def _check_agreement(args: Any, key: str, values: list[float]) -> None:
    name = _ARGUMENTS[key]
    if getattr(args, name) not in (getattr(type(args), name), *values):
        raise ValueError(
            f"TrainingArguments has {name}={getattr(args, name)}, but the optimizer has "
            f"{key}={' and '.join(map(str, dict.fromkeys(values)))}. Give one of them, or make them equal."
        )


def _check_one_warmup(args: Any, optimizer: ScheduleFree, step: int) -> None:
    groups = [group for group in optimizer.param_groups if group["warmup_steps"]]
    if not groups:
        return
    if args.warmup_steps:
        other = f"TrainingArguments has warmup_steps={args.warmup_steps}"
    elif (kind := _deepspeed_config().get("scheduler", {}).get("type", "")).startswith("Warmup"):
        other = f"the DeepSpeed config has the scheduler {kind}"
    elif not step and any(group["lr"] < group.get("initial_lr", 0) for group in groups):
        other = "the scheduler starts below the full rate"
    else:
        return
    raise ValueError(
        f"the optimizer has warmup_steps={groups[0]['warmup_steps']} and {other}, which would warm up twice. Keep one."
    )


def _mention_unused_arguments(args: Any, optimizer: ScheduleFree) -> None:
    group, name_of_ours = optimizer.param_groups[0], type(optimizer).__name__
    used = {"adam_beta1": group["betas"][0], "adam_beta2": group["betas"][1], "adam_epsilon": group.get("eps")}
    for name, value in used.items():
        if getattr(args, name) not in (getattr(type(args), name), value):
            _log(args, f"{name}={getattr(args, name)} is for AdamW. {name_of_ours} has its own, which is {value}.")


def _log(args: Any, message: str) -> None:
    if args.should_log:
        logging.getLogger(__name__).warning(message)
