"""What all of DeepSpeed's stages share. By itself, this is stage 0 in fp32."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from sharded_sf.engines.deepspeed import methods
from sharded_sf.engines.names import bare_module
from sharded_sf.engines.replicated import DDP
from sharded_sf.foreign_names import DEEPSPEED_LOSS_SCALE, DEEPSPEED_PROGRESS
from sharded_sf.kernels import Element, Launcher


def _take_loaded(e: Element) -> None:
    """Copy a loaded weight into its master. An element that was not loaded keeps the bits that only its master has."""
    master, copy = e.load("master"), e.load("copy")
    e.store("master", (copy == e.rounded("copy", master)).choose(master, copy))


class DeepSpeed(DDP):
    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(bare_module(engine), optimizer)
        self.engine = engine
        self.zero = engine.optimizer  # DeepSpeed's wrapper around the optimizer, if it has one
        self.owns_groups = self.zero is not optimizer

    def gradient_holders(self, stepped: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(self.module.parameters())

    def take_loaded_weights(self) -> None:
        for master, copy in self.masters_and_copies():
            Launcher().run(_take_loaded, {"master": [master.data], "copy": [copy.data]}, [{}])

    def masters_and_copies(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        """Return each master weight on this rank, with the model's copy of the same elements."""
        return ()

    def adopt(self) -> None:
        stepped = {shard.tensor for shard in self.shards()}
        for param in [param for param in self.optimizer.state if param not in stepped]:
            if self.optimizer.state[param].get("step"):
                raise RuntimeError(
                    "the optimizer had state before DeepSpeed replaced its parameters, and that state would be "
                    "lost. Load checkpoints after deepspeed.initialize or accelerator.prepare."
                )
            del self.optimizer.state[param]
        methods.install(self.engine, self.optimizer, self._restart_from_model)

    def _restart_from_model(self) -> None:
        self.take_loaded_weights()  # in stage 0, DeepSpeed leaves the masters as they were
        self.optimizer.reset()

    def counters(self) -> dict[str, Any]:
        counters = {name: getattr(self.engine, name) for name in DEEPSPEED_PROGRESS}
        if scaler := self._dynamic_scaler():
            counters["loss_scale"] = {name: getattr(scaler, name) for name in DEEPSPEED_LOSS_SCALE}
        return {"deepspeed": counters}

    def load_counters(self, counters: dict[str, Any]) -> None:
        saved = counters.get("deepspeed", {})
        for name in saved.keys() & DEEPSPEED_PROGRESS:
            setattr(self.engine, name, saved[name])
        if scaler := self._dynamic_scaler():
            for name in saved.get("loss_scale", {}).keys() & DEEPSPEED_LOSS_SCALE:
                setattr(scaler, name, saved["loss_scale"][name])

    @contextmanager
    def uncounted_step(self) -> Iterator[None]:
        counters = self.counters()
        unclipped = (self.zero, "clip_grad", 0.0) if self.owns_groups else (self.engine, "gradient_clipping", lambda: 0)
        with ExitStack() as restore:
            restore.callback(self.load_counters, counters)
            for name in "_global_grad_norm", "micro_steps":
                restore.callback(setattr, self.engine, name, getattr(self.engine, name))
            for owner, name, value in unclipped, (self.engine, "lr_scheduler", None):
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield

    def _dynamic_scaler(self) -> Any:
        if not (self.engine.fp16_enabled() and self.engine.dynamic_loss_scale()):
            return None
        return getattr(self.zero, "loss_scaler", None) or self.zero.loss_scale_config
