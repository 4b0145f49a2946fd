"""What all of DeepSpeed's stages share. By itself, this is stage 0 in fp32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from sharded_sf.engines.deepspeed import hooks
from sharded_sf.engines.names import bare_module
from sharded_sf.engines.replicated import Replicated

_PROGRESS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class DeepSpeed(Replicated):
    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(bare_module(engine), optimizer)
        self.engine = engine
        self.zero = engine.optimizer  # DeepSpeed's wrapper around the optimizer, if it has one
        self.owns_groups = self.zero is not optimizer

    def adopt(self) -> None:
        stepped = {shard.tensor for shard in self.shards()}
        for param in [param for param in self.optimizer.state if param not in stepped]:
            if self.optimizer.state[param].get("step"):
                raise RuntimeError(
                    "the optimizer had state before DeepSpeed replaced its parameters, and that state would be "
                    "lost. Load checkpoints after deepspeed.initialize or accelerator.prepare."
                )
            del self.optimizer.state[param]
        hooks.install(self.engine, self.optimizer)

    def took_weights_alone(self) -> None:
        """Called after DeepSpeed has loaded a checkpoint without the optimizer's state."""

    def counters(self) -> dict[str, Any]:
        counters = {name: getattr(self.engine, name) for name in _PROGRESS}
        if scaler := self._dynamic_scaler():
            counters["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE}
        return {"deepspeed": counters}

    def load_counters(self, counters: dict[str, Any]) -> None:
        saved = counters.get("deepspeed", {})
        for name in saved.keys() & _PROGRESS:
            setattr(self.engine, name, saved[name])
        if scaler := self._dynamic_scaler():
            for name in saved.get("loss_scale", {}).keys() & _LOSS_SCALE:
                setattr(scaler, name, saved["loss_scale"][name])

    @contextmanager
    def off_the_record(self) -> Iterator[None]:
        counters = self.counters()
        with ExitStack() as restore:
            restore.callback(self.load_counters, counters)
            for name in "_global_grad_norm", "micro_steps":
                restore.callback(setattr, self.engine, name, getattr(self.engine, name))
            restore.enter_context(patch.object(self.engine, "lr_scheduler", None))
            if not self.owns_groups:
                restore.enter_context(patch.object(self.engine, "gradient_clipping", lambda: 0.0))
            else:
                restore.enter_context(patch.object(self.zero, "clip_grad", 0.0))
            yield

    def _dynamic_scaler(self) -> Any:
        if not (self.engine.fp16_enabled() and self.engine.dynamic_loss_scale()):
            return None
        return getattr(self.zero, "loss_scaler", None) or self.zero.loss_scale_config
