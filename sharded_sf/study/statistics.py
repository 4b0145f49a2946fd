"""Statistics of an optimizer's updates and state, which do not depend on how the model is sharded.

An update is what one step did to the weights, weight decay included. Each rank adds up its own pieces in
double precision, and only those sums are reduced, so padding and replicas never count.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sharded_sf.engines.base import Engine, Shard
from sharded_sf.optim import Sophia
from sharded_sf.optim.saved_state import SavedState

STATISTICS = {
    "update_rms": "update RMS",
    "update_to_weight": "update-to-weight ratio",
    "update_cosine": "cosine of successive updates",
    "clipped_fraction": "clipped fraction",
}

CHUNK = 1 << 22  # elements, which bounds the memory that the arithmetic takes on the device

Snapshot = list[torch.Tensor]


class _Chunk(NamedTuple):
    start: int
    stop: int
    layer: str


class _Sums(NamedTuple):
    elements: float
    update_squared: float
    weight_squared: float
    previous_squared: float
    update_times_previous: float
    clipped: float


def layer_of(name: str) -> str:
    """Return the numbered block that a parameter is in, or else its module."""
    block = re.match(r"(.*?\.)?\d+(?=\.)", name)
    return block[0] if block else name.rpartition(".")[0] or name


class UpdateMeter:
    """Measures the updates of an optimizer. Every rank must call each method."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state = engine, SavedState(engine.optimizer)
        shards = engine.shards()
        layers = {layer_of(span.piece.name) for shard in shards for span in shard.spans}
        self._layers = sorted(layers, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
        self._device = shards[0].tensor.device
        # The ranks of an engine that does not shard add nothing up, so each of them counts everything.
        self._chunks = [(shard, _chunks_of(shard)) for shard in shards if shard.replica == 0 or not engine.sharded]

    def snapshot(self) -> Snapshot:
        """Return this rank's weights, copied to the host. Under DeepSpeed, those are the masters."""
        return [self._read(shard, chunk).to("cpu", copy=True) for shard, chunks in self._chunks for chunk in chunks]

    def measure(self, snapshots: Sequence[Snapshot]) -> dict[str, float]:
        """Return the statistics of the step just taken, overall and as `<statistic>/<layer>`.

        `snapshots` ends with the weights before that step. The cosine also needs those of one step earlier.
        """
        rows = torch.zeros(len(self._layers), len(_Sums._fields), dtype=torch.float64, device=self._device)
        row_of = dict(zip(self._layers, rows, strict=True))
        history = zip(snapshots[-2:][0], snapshots[-1], strict=True)
        for shard, chunks in self._chunks:
            clipped = self._clipped(shard)
            for chunk in chunks:
                earlier, before = (weights.to(self._device).double() for weights in next(history))
                update, previous = self._read(shard, chunk).double() - before, before - earlier
                row = row_of[chunk.layer]
                row[0] += len(update)
                row[1:5] += torch.stack([update @ update, before @ before, previous @ previous, update @ previous])
                row[5] += math.nan if clipped is None else clipped[chunk.start : chunk.stop].sum()
        rows = self._engine.sum_over_shards(rows)

        measured = _statistics(_Sums(*rows.sum(0).tolist()))
        for layer, sums in zip(self._layers, rows.tolist(), strict=True):
            measured |= {f"{name}/{layer}": value for name, value in _statistics(_Sums(*sums)).items()}
        return measured

    def size(self) -> dict[str, int]:
        """Return the trained parameters, and the bytes of one whole copy of the state beside them."""
        parameters = state_bytes = 0
        for shard, _ in self._chunks:
            state = self._engine.optimizer.state.get(shard.tensor, {})
            tensors = [value for name, value in state.items() if isinstance(value, torch.Tensor) and name != "step"]
            count = sum(span.piece.numel for span in shard.spans)
            parameters += count
            state_bytes += count * sum(each.element_size() for each in tensors if each.shape == shard.tensor.shape)
        totals = self._engine.sum_over_shards(torch.tensor([parameters, state_bytes], device=self._device))
        return dict(zip(("parameters", "state_bytes"), totals.tolist(), strict=True))

    def _read(self, shard: Shard, chunk: _Chunk) -> torch.Tensor:
        return self._state.read(shard.tensor, "weight", chunk.start, chunk.stop)

    def _clipped(self, shard: Shard) -> torch.Tensor | None:
        optimizer = self._engine.optimizer
        if not isinstance(optimizer, Sophia):
            return None
        assert shard.group is not None
        return optimizer.clipped(shard.tensor, optimizer.param_groups[shard.group]).flatten()


def _chunks_of(shard: Shard) -> list[_Chunk]:
    return [
        _Chunk(start, min(start + CHUNK, offset + piece.numel), layer_of(piece.name))
        for offset, piece, _ in shard.spans
        for start in range(offset, offset + piece.numel, CHUNK)
    ]


def _statistics(sums: _Sums) -> dict[str, float]:
    """Work out the statistics that are defined: a step that moved nothing has no direction, and only Sophia clips."""
    fractions = {
        "update_rms": (math.sqrt(sums.update_squared), math.sqrt(sums.elements)),
        "update_to_weight": (math.sqrt(sums.update_squared), math.sqrt(sums.weight_squared)),
        "update_cosine": (sums.update_times_previous, math.sqrt(sums.update_squared * sums.previous_squared)),
        "clipped_fraction": (sums.clipped, sums.elements),
    }
    return {name: top / bottom for name, (top, bottom) in fractions.items() if bottom and math.isfinite(top / bottom)}
