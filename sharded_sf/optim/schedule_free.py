"""Refined Schedule-Free AdamW: its options, its two modes, and the check after a resume."""

import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import xxhash
from torch.optim.optimizer import ParamsT

from sharded_sf.optim import state_dicts
from sharded_sf.optim.base import Advance, KernelOptimizer, unwrap
from sharded_sf.optim.entries import Entry, Tensors, real_dtype
from sharded_sf.optim.storage import STORAGES, Lean
from sharded_sf.optim.work import Cohort, Work
from sharded_sf.rules import schedule_free


class RefinedSFAdamW(KernelOptimizer):
    """Refined Schedule-Free AdamW. The model trains at y, and is evaluated and shipped at the average x.

    Args:
        params: parameters or groups, as for any torch optimizer.
        lr: the learning rate. It needs no decay.
        betas: β1 places y between z (0) and x (1); β2 is AdamW's.
        eps: added to √v̂.
        weight_decay: decoupled, as in AdamW, and taken at y.
        warmup_steps: the steps over which the rate rises linearly.
        decoupling_c: C. (1−β1)·C says how much faster than in the original method x follows z, and
            5 to 20 works best. None is the original.
        storage: "full" keeps z, x and v (16 bytes a parameter with its weight); "lean" takes 12, and
            "compact" 8.
        r, weight_lr_power: step t has the weight tʳ·γₜ^power in the average.
        inner_momentum: above 0, z follows a moving average of the gradient, for 4 more bytes.
    """

    COUNTERS: ClassVar[dict[str, Any]] = schedule_free.Counters()._asdict()
    _knows_caller = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        decoupling_c: float | None = 100.0,
        storage: str = "full",
        *,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        inner_momentum: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "decoupling_c": decoupling_c,
            "storage": storage,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "inner_momentum": inner_momentum,
        }
        super().__init__(params, defaults)
        self.storage = STORAGES[storage]()
        self.averaging_weight = 0.0  # the last step's c
        self._resumed = False  # whether the weights have yet to be checked against loaded state

    @property
    def training(self) -> bool:
        """Whether the model holds y. The mode is kept in the groups, which every kind of save carries."""
        return bool(self.param_groups[0]["train_mode"])

    def train(self) -> None:
        """Put y in the model."""
        if self.engine is None and not self._knows_caller:
            _refuse_bare_trainer()
            self._knows_caller = True
        self._switch(training=True)

    def eval(self) -> None:
        """Put x in the model."""
        self._switch(training=False)

    def restart_average(self) -> None:
        """Forget how long x has been averaged, for a new phase of training. Nothing else changes."""
        for entry in self._entries():
            entry.state["weight_sum"] = 0.0

    def reset(self) -> None:
        """Start afresh from the weights as they are."""
        training = self.training
        self.forget_weights()
        for entry in self._entries():
            self.clear(entry.param)
        self._set_mode(training)

    def settle(self) -> None:
        """Take edits of the weights into the state, so that this run and one resumed from it stay alike."""
        self._switch(self.training)
        with torch.inference_mode(False), torch.no_grad():
            if self.engine:
                self.engine.release()
            changed = self.storage.settle(self._started(), self.training)
        if self._anywhere(changed):
            with self.editing():
                pass

    def forget_weights(self) -> None:
        """Go to train mode without a look at the weights, which the caller is about to overwrite."""
        self._resumed = False
        self.storage.parked.clear()
        self._set_mode(training=True)

    @contextmanager
    def editing(self) -> Iterator[None]:
        if self.engine:
            with self.engine.editing():
                yield
        else:
            with torch.inference_mode(False), torch.no_grad():
                yield
            torch.clear_autocast_cache()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group["train_mode"] = self.training if self.param_groups else True
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("storage", "averaging_weight", "_resumed")}
        return {**super().__getstate__(), **own}

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group["storage"] != self.defaults["storage"]:
            raise ValueError("storage is one choice for the whole optimizer; a group cannot have its own")

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return self.storage.slots(dtype) | ({"m": real_dtype(dtype)} if group["inner_momentum"] else {})

    def check_can_step(self) -> None:
        if not self.training:
            raise RuntimeError("step() was called in eval mode, where the model holds x; call train() first")
        if self._resumed:
            # Not a switch: the backward pass is over, and the step will publish the weights.
            with torch.no_grad():
                if self._check_resume():
                    warnings.warn("this gradient was taken at x: call train() after a load", stacklevel=2)

    def _update(self, work: Work) -> None:
        if any(cohort["step"] == 0 for cohort in work.cohorts):
            entries = [Entry(param, self.state[param]) for param in work.params]
            self.storage.start([entry for entry in entries if not entry.state["step"]])
        self._launch(self.storage.step, work, self._advance, by_piece=self.storage.stochastic)

    def _advance(self, cohort: Cohort) -> Advance:
        before = schedule_free.Counters(*[cohort[name] for name in self.COUNTERS])
        counters, coefficients = schedule_free.advance(cohort.group, before)
        self.averaging_weight = coefficients.c
        seed = xxhash.xxh32_intdigest(counters.step.to_bytes(8, "little")) - 2**31
        return counters._asdict(), {**coefficients._asdict(), "seed": seed}

    def _switch(self, training: bool) -> None:
        if training == self.training and not self._resumed:
            return
        if training != self.training or self._started():
            self._require_attach("train()" if training else "eval()")
        with self.editing():
            if self._resumed:
                self._check_resume()
            if training != self.training:
                self.storage.switch(self._started(), self.training)
                self._set_mode(training)

    def _set_mode(self, training: bool) -> None:
        for group in self.param_groups:
            group["train_mode"] = training

    def _started(self) -> list[Entry]:
        """The entries that have taken a step. In the others, z = x = y = whatever the weight is."""
        return [entry for entry in self._entries() if entry.state["step"]]

    def _anywhere(self, flag: bool) -> bool:
        return bool(self.engine.total(torch.tensor(float(flag)))) if self.engine else flag

    def _check_resume(self) -> bool:
        """A resume is no edit: the weights must be the loaded x or y, and become the one for this mode.

        Returns whether any was the other one.
        """
        entries = self._started()
        others = self.storage.unlike(entries, self.training)
        if self._anywhere(bool(self.storage.unlike(others, not self.training))):
            raise RuntimeError(
                "the model's weights are neither the x nor the y of the optimizer state that was loaded, so "
                "the two come from different saves. Load the model that was saved with this optimizer state."
            )
        self.storage.redraw(entries, self.training)
        self._resumed = False
        return bool(others)

    def _export(self, entries: list[Entry]) -> list[dict[str, Any]]:
        self.storage.start([entry for entry in entries if not entry.state["step"]])
        # Until they are checked, the weights may be anything, and are no edits.
        started = [] if self._resumed else self._started()
        exported = self.storage.export(started, self.training)
        shown = {entry.param: state for entry, state in zip(started, exported, strict=True)}
        as_is = self.storage.with_y if isinstance(self.storage, Lean) else lambda entry: entry.state
        return [shown.get(entry.param) or as_is(entry) for entry in entries]

    def _import(self, param: torch.Tensor, saved: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
        real = real_dtype(param.dtype)
        if group["storage"] != self.storage.name:
            expected = STORAGES[group["storage"]].saved_slots(real)
            theirs = state_dicts.copy_entry(self, param, saved, expected)
            saved = saved | self.convert(theirs, group["storage"], saved["beta1"])
        slots = {slot: dtype for slot, dtype in self._slots(group, param.dtype).items() if slot != "m"}
        entry = state_dicts.copy_entry(self, param, saved, slots | ({"m": real} if "m" in saved else {}))
        if isinstance(self.storage, Lean):
            entry["y"] = state_dicts.copy_slot(param, "y", saved["y"], real, "cpu")
        return entry

    def _loaded(self) -> None:
        self.storage.launcher.forget()
        saved_y = [(entry, entry.state.pop("y")) for entry in self._entries() if "y" in entry.state]
        self.storage.parked = {entry.param: y for entry, y in saved_y if entry.state["step"]}
        self._resumed = True

    def convert(self, slots: Tensors, storage: str, beta1: float) -> Tensors:
        """The saved slots of this optimizer's storage, from those of another."""
        return self.storage.encode(STORAGES[storage].decode(slots, beta1))


def _refuse_bare_trainer() -> None:
    """Hugging Face's Trainer calls `train()` before each batch, and `eval()` before no save."""
    if any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in traceback.walk_stack(None)):
        raise RuntimeError(
            "by itself, Trainer would decay the rate and save y in place of x. "
            "Give it callbacks=[sharded_sf.hf.ScheduleFreeCallback()]."
        )


@contextmanager
def averaged(optimizer: Any) -> Iterator[None]:
    """Inside, the model computes with x. Afterwards it is in the mode that it was in.

    Takes the bare optimizer or a wrapped one, and does nothing for a baseline that has no average.
    """
    bare = unwrap(optimizer)
    if not isinstance(bare, RefinedSFAdamW):
        if hasattr(bare, "eval") or not isinstance(bare, torch.optim.Optimizer):
            raise TypeError(f"averaged() takes an optimizer of sharded_sf, not a {type(bare).__name__}")
        yield
        return
    restore = bare.train if bare.training else bare.eval
    bare.eval()
    try:
        yield
    finally:
        restore()
