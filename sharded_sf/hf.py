"""Schedule-Free training in the Hugging Face `Trainer`."""

import inspect
import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from transformers import SchedulerType, Trainer, TrainerCallback

from sharded_sf.engines import attach
from sharded_sf.engines.wrapping import Method, save_model, save_run, wrap_method
from sharded_sf.optim.base import unwrap
from sharded_sf.optim.schedule_free import RefinedSFAdamW

_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay"}  # the optimizer's names, and Trainer's
_FORM = (
    "Trainer(model, args, optimizer_cls_and_kwargs=(sharded_sf.RefinedSFAdamW, {'lr': 2e-3}), "
    "callbacks=[sharded_sf.hf.ScheduleFreeCallback()])"
)


class ScheduleFreeCallback(TrainerCallback):
    """Makes `Trainer` evaluate and save x, keep the rate constant, and leave x in the model when it ends.

    Give it to Trainer's constructor. A rate or a weight decay may be given in the `TrainingArguments` or to the
    optimizer; an argument that has its default value counts as not given.

    Args:
        allow_decay: keep the linear decay that Trainer has by default. Other schedules are always kept.
    """

    def __init__(self, allow_decay: bool = False) -> None:
        self.allow_decay = allow_decay

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The events come too late to set the optimizer up, and none comes before a save.
        trainer = _calling_trainer()
        wrap_method(trainer, "_prepare_for_training", self._prepare, trainer)
        wrap_method(trainer, "_load_optimizer_and_scheduler", _load_optimizer, trainer)
        wrap_method(trainer, "_save_checkpoint", _save_checkpoint, trainer)
        wrap_method(trainer, "save_model", _save_model, trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        if "_prepare_for_training" not in vars(_calling_trainer()):
            raise RuntimeError(f"add_callback() comes too late for ScheduleFreeCallback to set up. Write {_FORM}.")
        if state.global_step and not any(entry.get("step") for entry in unwrap(optimizer).state.values()):
            _log(args, "The checkpoint has no optimizer state, so the average starts afresh from its model.")

    def on_epoch_end(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        # If this was the last epoch, the best model may be loaded next, and it must become x, not y.
        # If not, Trainer calls train() before the next batch.
        unwrap(optimizer).eval()

    on_train_end = on_epoch_end

    def _prepare(self, trainer: Trainer, method: Method, *args: Any, **kwargs: Any) -> Any:
        with _agreed_hyperparameters(trainer), self._schedule(trainer):
            prepared = method(*args, **kwargs)
        optimizer = _attach(trainer)
        if not trainer.optimizer_cls_and_kwargs and "optimizer" not in _deepspeed_config(trainer):
            _agree_with_ready_made(trainer.args, optimizer)
        _check_one_warmup(trainer, optimizer)
        _mention_unused_arguments(trainer.args, optimizer)
        return prepared

    @contextmanager
    def _schedule(self, trainer: Trainer) -> Iterator[None]:
        args = trainer.args
        has_own = trainer.lr_scheduler is not None and not trainer._created_lr_scheduler
        if (
            self.allow_decay
            or has_own
            or "scheduler" in _deepspeed_config(trainer)
            or args.lr_scheduler_type != "linear"
        ):
            yield
            return
        _log(
            args,
            "Schedule-Free needs no decay, so Trainer's linear decay is now a constant rate after the warm-up. "
            "ScheduleFreeCallback(allow_decay=True) keeps the decay.",
        )
        with patch.object(args, "lr_scheduler_type", SchedulerType.CONSTANT_WITH_WARMUP):
            yield


def _calling_trainer() -> Trainer:
    """Trainer passes its callbacks everything but itself."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(caller for caller in callers if isinstance(caller, Trainer))


def _deepspeed_config(trainer: Trainer) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}


@contextmanager
def _agreed_hyperparameters(trainer: Trainer) -> Iterator[None]:
    """Left alone, Trainer passes on no `learning_rate`, and puts its own `weight_decay` over the optimizer's.

    The arguments are put back afterwards, since they may go on to another Trainer.
    """
    args, config = trainer.args, _deepspeed_config(trainer)
    config.setdefault("zero_force_ds_cpu_optimizer", False)  # or CPU offload swaps in DeepSpeed's Adam
    with ExitStack() as restore:
        if "optimizer" in config:  # Trainer itself compares the values that are there with its arguments
            if trainer.optimizer_cls_and_kwargs:
                raise ValueError('optimizer_cls_and_kwargs is ignored if the DeepSpeed config has an "optimizer"')
            params = config["optimizer"].setdefault("params", {})
            params.update({key: getattr(args, name) for key, name in _ARGUMENTS.items() if key not in params})
        elif trainer.optimizer_cls_and_kwargs:
            kind, options = trainer.optimizer_cls_and_kwargs
            agreed = {key: options.get(key, getattr(args, name)) for key, name in _ARGUMENTS.items()}
            for key, value in agreed.items():
                _check_agreement(args, key, [value])
            restore.enter_context(patch.object(trainer, "optimizer_cls_and_kwargs", (kind, options | agreed)))
            restore.enter_context(patch.object(args, "weight_decay", agreed["weight_decay"]))
        yield


def _check_agreement(args: Any, key: str, values: list[float]) -> None:
    name = _ARGUMENTS[key]
    if getattr(args, name) not in (getattr(type(args), name), *values):
        raise ValueError(
            f"TrainingArguments has {name}={getattr(args, name)}, but the optimizer has "
            f"{key}={' and '.join(map(str, dict.fromkeys(values)))}. Give one of them, or make them equal."
        )


def _attach(trainer: Trainer) -> RefinedSFAdamW:
    bare = unwrap(trainer.optimizer)
    if not isinstance(bare, RefinedSFAdamW):
        raise TypeError(
            f"Trainer would train with {type(bare).__name__}, not RefinedSFAdamW. Write {_FORM}. Under DeepSpeed, "
            'Trainer throws away `optimizers=`, and CPU offload needs "zero_force_ds_cpu_optimizer": false.'
        )
    return attach(trainer.model_wrapped, trainer.optimizer)


def _agree_with_ready_made(args: Any, optimizer: RefinedSFAdamW) -> None:
    """For an optimizer from `optimizers=`, or from a subclass's `create_optimizer`."""
    groups = optimizer.param_groups
    if not any(group["weight_decay"] for group in groups):
        for group in groups:
            group["weight_decay"] = args.weight_decay
    _check_agreement(args, "weight_decay", [group["weight_decay"] for group in groups])
    _check_agreement(args, "lr", [group.get("initial_lr", group["lr"]) for group in groups])


def _check_one_warmup(trainer: Trainer, optimizer: RefinedSFAdamW) -> None:
    groups = [group for group in optimizer.param_groups if group["warmup_steps"]]
    if not groups:
        return
    if trainer.args.warmup_steps:
        other = f"TrainingArguments has warmup_steps={trainer.args.warmup_steps}"
    elif (kind := _deepspeed_config(trainer).get("scheduler", {}).get("type", "")).startswith("Warmup"):
        other = f"the DeepSpeed config has the scheduler {kind}"
    elif not trainer.state.global_step and any(group["lr"] < group.get("initial_lr", 0) for group in groups):
        other = "the scheduler starts below the full rate"
    else:
        return
    raise ValueError(
        f"the optimizer has warmup_steps={groups[0]['warmup_steps']} and {other}, which would warm up twice. Keep one."
    )


def _mention_unused_arguments(args: Any, optimizer: RefinedSFAdamW) -> None:
    group = optimizer.param_groups[0]
    used = {"adam_beta1": group["betas"][0], "adam_beta2": group["betas"][1], "adam_epsilon": group["eps"]}
    for name, value in used.items():
        if getattr(args, name) not in (getattr(type(args), name), value):
            _log(args, f"{name}={getattr(args, name)} is for AdamW. RefinedSFAdamW has its own, which is {value}.")


def _load_optimizer(trainer: Trainer, method: Method, *args: Any, **kwargs: Any) -> Any:
    _attach(trainer)  # under FSDP, Accelerate loads only the state that already exists
    return method(*args, **kwargs)


def _save_checkpoint(trainer: Trainer, method: Method, *args: Any, **kwargs: Any) -> Any:
    return save_run(unwrap(trainer.optimizer), method, *args, **kwargs)


def _save_model(trainer: Trainer, method: Method, *args: Any, **kwargs: Any) -> Any:
    if trainer.optimizer is None:  # nothing has been trained
        return method(*args, **kwargs)
    return save_model(trainer.optimizer, method, *args, **kwargs)


def _log(args: Any, message: str) -> None:
    if args.should_log:
        logging.getLogger(__name__).warning(message)
