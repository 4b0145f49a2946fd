"""Which point the weights show, and every way in which that changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum
from typing import Any

import torch

from sharded_sf.engines.base import Engine
from sharded_sf.engines.meeting import meet_to_switch
from sharded_sf.optim.entries import WeightEntry, local, without
from sharded_sf.optim.storage import Storage
from sharded_sf.rules.points import Point

_GRADIENT_AT_X = (
    "this step's gradient was taken while the weights showed x, not y. Call optimizer.train() before a gradient "
    "that does not come through the model's forward pass, and optimizer.zero_grad() after one taken for evaluation. "
    "If the loop evaluates or saves between a forward pass and its backward pass, use "
    "sharded_sf.attach(model, optimizer, follow=False)."
)


class Unchecked(Enum):
    """The optimizer's state was loaded, and the model's may come before or after. So the weights are not trusted."""

    CONTENTS_UNKNOWN = "anything"
    MATCHING_WEIGHTS_AT_X = "x, wherever they were the loaded x or y"


class Modes:
    """Keeps the mode of one optimizer, which is `shows` and `held`. Nothing outside this class changes either.

    Attributes:
        shows: what is in the weights.
        held: the point that `eval()`, `averaged` or `unaveraged` has asked for. With None, the forward pass decides.
        started: whether any weight has taken a step. Until then x = y, and no switch has anything to do.
    """

    def __init__(self, storage: Storage, state: dict[torch.Tensor, dict[str, Any]]) -> None:
        self.storage, self.state = storage, state
        self.shows: Point | Unchecked = Point.Y
        self.held: Point | None = None
        self.started = False
        self._detach()

    def _detach(self) -> None:
        self.engine: Engine | None = None
        self.after_switch: Callable[[], None] | None = None
        self.gradient_wanted = False  # whether a forward pass with gradients has come since the last step
        self._model_was_loaded = False
        self._taken_at_x: set[torch.Tensor] = set()
        self._gradient_hooks: list[Any] = []

    def __getstate__(self) -> tuple[Any, ...]:
        return self.storage, self.state, self.shows, self.held, self.started

    def __setstate__(self, values: tuple[Any, ...]) -> None:
        self.storage, self.state, self.shows, self.held, self.started = values
        self._detach()

    @property
    def point(self) -> Point | None:
        """What the weights show, or None until they have been checked against loaded state."""
        return self.shows if isinstance(self.shows, Point) else None

    # What the model's hooks report.

    def wanted_in_pass(self, evaluating: bool, inputs: tuple[Any, ...]) -> Point | None:
        """Return the point that a forward pass should compute with now, or None for whichever the weights show."""
        if not torch.is_grad_enabled():
            if self.held or evaluating:
                return self.held or Point.X
            # Reentrant activation checkpointing runs a training pass without gradients, and again with them.
            if self.shows is Point.Y or not any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs):
                return None
        self.gradient_wanted = True
        if self._taken_at_x:
            self.forget_zeroed_gradients()
        return self.held or Point.Y

    def before_weights_are_read(self) -> None:
        """Put x in the weights, because something is about to save, copy or evaluate them."""
        if self.shows is Point.Y:
            self.show(Point.X)
        elif self.shows is Unchecked.CONTENTS_UNKNOWN:
            # No error for weights that do not fit: torch's `set_state_dict` looks before it loads the model.
            with self._editing(Point.X):
                entries = self._started_entries()
                self.storage.rewrite_weights(without(entries, self._neither_x_nor_y(entries)), Point.X)
            self._set(Unchecked.MATCHING_WEIGHTS_AT_X)

    def before_model_load(self) -> None:
        """Prepare for a state dict to be loaded into the model.

        What is loaded becomes x, unless it is the model that belongs to optimizer state just loaded.
        """
        if self.point is None:
            self.shows = Unchecked.CONTENTS_UNKNOWN
        else:
            self.show(Point.X)
        self._model_was_loaded = True

    # What the optimizer and its user ask for.

    def show(self, wanted: Point) -> None:
        if wanted is self.shows or not self.started:
            return
        with self._editing(wanted):
            entries = self._started_entries()
            if self.point is None:
                self._check_resume(entries)
                self.storage.rewrite_weights(entries, wanted)
            else:
                self.storage.switch(entries, wanted)
        self._set(wanted)

    def hold(self, point: Point | None) -> None:
        self.held = point

    def before_step(self, has_gradients: Callable[[], bool]) -> None:
        """Bring y back if the weights show x, or raise if the gradient was not taken at y."""
        if self.held is Point.X:
            raise RuntimeError("step() was called in eval mode, where the model holds x; call train() first")
        if self._taken_at_x:
            self.forget_zeroed_gradients()
        if self._taken_at_x or (self.shows is not Point.Y and self._was_at_x() and has_gradients()):
            raise RuntimeError(_GRADIENT_AT_X)
        self.show(Point.Y)
        self._take_loaded_weights()

    def after_step(self) -> None:
        self.started, self.gradient_wanted = True, False

    def forget_zeroed_gradients(self) -> None:
        if not (self.engine and self.engine.owns_groups and self.engine.sharded):  # ZeRO has moved them out of sight
            self._taken_at_x -= {
                param for param in self._taken_at_x if param.grad is None or not local(param.grad).any()
            }

    # Saving and loading.

    def absorb_edits(self) -> None:
        """Take edits of the weights into the state, so that this run and one resumed from it stay alike."""
        self.show(self.point or self.held or Point.X)
        assert self.point is not None
        with torch.inference_mode(False), torch.no_grad():
            self._take_loaded_weights()
            changed = self.storage.absorb_edits(self._started_entries(), self.point)
        if self._on_any_rank(changed):
            with self._editing(self.point):
                pass

    def export(self, entries: list[WeightEntry]) -> list[dict[str, Any]]:
        self._take_loaded_weights()
        return self.storage.export(entries, self.point, on_host=bool(self.engine and self.engine.owns_groups))

    def after_state_load(self, *, rewrite_weights: bool) -> None:
        """Take note that the state has been replaced.

        With `rewrite_weights`, so are the weights, and the caller publishes them.
        """
        entries = self._started_entries()
        self.started, self.gradient_wanted, self._model_was_loaded = bool(entries), False, False
        self._taken_at_x.clear()
        if not entries:
            self._set(Point.Y)
        elif rewrite_weights:
            self.storage.rewrite_weights(entries, point := self.held or Point.Y)
            self._set(point)
        else:
            self._set(Unchecked.CONTENTS_UNKNOWN)

    def _set(self, shows: Point | Unchecked) -> None:
        self.shows = shows
        self.stop_watching_gradients()
        if shows is Point.X or shows is Unchecked.MATCHING_WEIGHTS_AT_X:
            stepped = list(self.state)
            holders = self.engine.gradient_holders(stepped) if self.engine else stepped
            note = self._taken_at_x.add
            self._gradient_hooks = [t.register_post_accumulate_grad_hook(note) for t in holders if t.requires_grad]
        if self.after_switch:
            self.after_switch()

    def stop_watching_gradients(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    @contextmanager
    def _editing(self, wanted: Point) -> Iterator[None]:
        engine = self.engine
        if engine and engine.switches_together:
            meet_to_switch(wanted.value)
        with torch.inference_mode(False), torch.no_grad(), engine.editing() if engine else nullcontext():
            self._take_loaded_weights(done=wanted is Point.Y)
            yield
        torch.clear_autocast_cache()

    def _take_loaded_weights(self, done: bool = False) -> None:
        if self._model_was_loaded and self.engine:
            self.engine.take_loaded_weights()
            self._model_was_loaded = not done and self.shows is not Point.Y

    def _started_entries(self) -> list[WeightEntry]:
        """Return the entries that have taken a step. In the others, z = x = y = whatever the weight is."""
        return [WeightEntry(param, state) for param, state in self.state.items() if state.get("step")]

    def _was_at_x(self) -> bool:
        """Tell whether the weights have not shown y since the last step, or since the load."""
        if self.shows is not Unchecked.CONTENTS_UNKNOWN:
            return not self.gradient_wanted
        with torch.no_grad():
            entries = self._started_entries()
            self._check_resume(entries)
            return self._on_any_rank(bool(self.storage.mismatched(entries, Point.Y)))

    def _neither_x_nor_y(self, entries: list[WeightEntry]) -> list[WeightEntry]:
        return self.storage.mismatched(self.storage.mismatched(entries, Point.X), Point.Y)

    def _check_resume(self, entries: list[WeightEntry]) -> None:
        """Raise unless each weight equals the loaded state's x or y."""
        misfits = self._neither_x_nor_y(entries)
        if not self._on_any_rank(bool(misfits)):
            return
        cause = "the two come from different saves. Load the model that was saved with this optimizer state"
        if 0 < len(misfits) < len(entries):
            cause = (
                f"the model was loaded only in part: {len(entries) - len(misfits)} of {len(entries)} weights fit. "
                "Trainer passes over weights that have other names on disk, as GPT-NeoX's and Mixtral's do. Make the "
                "model with from_pretrained(checkpoint) before you resume, and do not mix different saves"
            )
        raise RuntimeError(
            f"the model's weights are neither the x nor the y of the loaded optimizer state, so {cause}."
        )

    def _on_any_rank(self, flag: bool) -> bool:
        """Tell whether `flag` is true on any rank that switches with this one.

        Only ranks that switch together are sure to get here together.
        """
        if self.engine and self.engine.switches_together:
            return bool(self.engine.sum_over_shards(torch.tensor(float(flag))))
        return flag
