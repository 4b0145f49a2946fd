"""A checkpoint of one method, read as if another method had written it. This is how a run changes optimizer.

The new method starts from the model, which is x. It keeps the step and Adam's second moment v, and nothing else.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sharded_sf.checkpoint.live import LiveRun
from sharded_sf.checkpoint.matching import Sources
from sharded_sf.format.arrays import Read, read_model
from sharded_sf.format.errors import CheckpointError
from sharded_sf.format.manifest import Manifest, Owner, TensorInfo
from sharded_sf.optim.matrices.saved_state import MOMENTUM, MatrixState
from sharded_sf.pieces import Piece
from sharded_sf.rules.averaging import Counters


class _MomentNames(NamedTuple):
    """What a method calls Adam's two moments."""

    first: str | None
    second: str


_MOMENTS = {
    "AdamW": _MomentNames("exp_avg", "exp_avg_sq"),
    "StableAdamW": _MomentNames("m", "v"),
    "Muon": _MomentNames("m", "v"),
    "RefinedSFAdamW": _MomentNames(None, "v"),  # its inner momentum starts as zeros by itself
    "RefinedSFMuon": _MomentNames(None, "v"),
}


class MethodConversion:
    """Presents a checkpoint of one method as a checkpoint of the live optimizers' method.

    `manifest` describes the state that the live optimizers get. It has their own hyperparameters.
    """

    def __init__(self, live: LiveRun, saved: Manifest, sources: Sources) -> None:
        self._saved = saved
        self._v_scales: dict[str, float] = {}
        owners = [Owner(owner.method, "plain" if owner.storage == "plain" else "full") for owner in live.owners]
        self.manifest = replace(saved, groups=[{} for _ in owners], owners=owners, tensors=dict(saved.tensors))
        for name, (source, *_) in sources.items():
            shard, info = live.held[name][0].shard, saved.tensors[source]
            slots, counters = {"weight": info.model_dtype}, dict[str, Any]()
            if shard.group is not None and info.group is not None and info.step:
                state = live.state_of(shard)
                is_matrix = isinstance(state, MatrixState) and state.is_matrix(name)
                slots, counters = self._state_for(source, owners[shard.group], live.groups[shard.group], is_matrix)
            self.manifest.tensors[source] = replace(info, slots=slots, counters=counters, group=shard.group)

    def reader(self, read: Read) -> Read:
        """Return a function that reads the new slots, given one that reads the saved ones."""

        def read_converted(slot: str, piece: Piece) -> np.ndarray:
            info, dtype = self._saved.tensors[piece.name], self.manifest.tensors[piece.name].slots[slot]
            if slot in ("weight", "z", "x"):
                values = read_model(read, info, piece)
            elif slot in ("v", "exp_avg_sq"):
                saved_slot = _MOMENTS[self._saved.owner_of(info).method].second
                values = read(saved_slot, piece).astype(dtype) * self._v_scales[piece.name]
            else:
                values = np.zeros(piece.numel, dtype)
            return values.astype(dtype, copy=False)

        return read_converted

    def _state_for(
        self, name: str, owner: Owner, group: dict[str, Any], is_matrix: bool
    ) -> tuple[dict[str, str], dict[str, Any]]:
        info = self._saved.tensors[name]
        old_method = self._saved.owner_of(info).method
        method = f"{owner.method} with amsgrad" if group.get("amsgrad") else owner.method
        if obstacle := _obstacle(name, info, old_method, method, is_matrix=is_matrix):
            raise CheckpointError(f"{obstacle}. load_weights() starts afresh")
        if not is_matrix:
            self._v_scales[name] = self._bias_ratio(info, group)
        moments = [MOMENTUM] if is_matrix else [slot for slot in _MOMENTS[owner.method] if slot]
        points = ["weight"] if owner.storage == "plain" else ["z", "x"]
        slots = dict.fromkeys(points + moments, "float64" if info.model_dtype == "float64" else "float32")
        if owner.storage != "plain":  # the average and the warm-up start afresh
            return slots, Counters(step=info.step, beta1=float(group["betas"][0]))._asdict()
        is_torchs = owner.method == "AdamW"
        return slots, {"step": float(info.step), "step.dtype": "float32"} if is_torchs else {"step": info.step}

    def _bias_ratio(self, info: TensorInfo, group: dict[str, Any]) -> float:
        """Return the factor on v that keeps v̂ = v / (1 − β2ᵗ) as it is when β2 changes."""
        new_beta = float(group["betas"][1])
        old_beta = self._saved.groups[info.group or 0].get("betas", (None, new_beta))[1]
        return (1 - new_beta**info.step) / (1 - old_beta**info.step)


def changes_method(live: LiveRun, saved: Manifest, sources: Sources) -> bool:
    for name, (source, *_) in sources.items():
        group, info = live.held[name][0].shard.group, saved.tensors[source]
        if group is not None and info.group is not None and live.owners[group].method != saved.owner_of(info).method:
            return True
    return False


def obstacle_to_change(saved: Manifest, method: str) -> str | None:
    """Say why a checkpoint cannot go on under a method, as far as its manifest tells."""
    for name, info in saved.tensors.items():
        old = saved.owner_of(info).method if info.group is not None and info.step else method
        if old != method and (obstacle := _obstacle(name, info, old, method, is_matrix=method.endswith("Muon"))):
            return obstacle
    return None


def _obstacle(name: str, info: TensorInfo, old: str, new: str, *, is_matrix: bool) -> str | None:
    if old not in _MOMENTS or new not in _MOMENTS:
        reason = f"only {', '.join(_MOMENTS)} keep the same second moment"
    elif not is_matrix and _MOMENTS[old].second not in info.slots:
        reason = f"{name} was trained as a matrix, and so has no second moment"
    else:
        return None
    return f"the state of {old} cannot become that of {new}: {reason}"
