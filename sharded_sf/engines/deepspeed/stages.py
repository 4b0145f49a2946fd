"""Where each of DeepSpeed's optimizer wrappers keeps the master weights, and how they reach the model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

from sharded_sf.engines.base import Shard, Span
from sharded_sf.engines.deepspeed import fused, methods
from sharded_sf.engines.deepspeed.base import DeepSpeed
from sharded_sf.pieces import Piece


class HalfStage0(DeepSpeed):
    """Stage 0 in bf16 or fp16: every rank has a master for each weight."""

    def shards(self) -> list[Shard]:
        names = self.names().parameters
        return [
            replace(self.shard(param, names[param]), tensor=master, group=index)
            for index, param, master in self._pairs()
        ]

    def publish(self) -> None:
        for _, param, master in self._pairs():
            param.data.copy_(master)

    def adopt(self) -> None:
        super().adopt()
        if self.engine.fp16_enabled():
            methods.scale_the_loss(self.engine)

    def masters_and_copies(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        return [(master, param) for _, param, master in self._pairs()]

    def _pairs(self) -> Iterable[tuple[int, torch.Tensor, torch.Tensor]]:
        for index, pair in enumerate(zip(self.zero.fp16_groups, self.zero.fp32_groups, strict=True)):
            yield from ((index, param, master) for param, master in zip(*pair, strict=True))


class FlatGroups(DeepSpeed):
    """The base of the stages that flatten each group.

    Each group's weights lie end to end, and each rank has the master of an equal stretch.
    """

    sharded = switches_together = True

    def publish(self) -> None:
        self.zero.update_lp_params()

    def _own_partitions(self, groups: Iterable[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        return [
            parts[dist.get_rank(ranks)] for parts, ranks in zip(groups, self.zero.real_dp_process_group, strict=False)
        ]

    def _partition(
        self, index: int, master: torch.Tensor, params: Sequence[torch.Tensor], offsets: Iterable[int]
    ) -> Shard:
        names = self.names().parameters
        first = dist.get_rank(self.zero.real_dp_process_group[index]) * master.numel()
        spans = []
        for param, offset in zip(params, offsets, strict=False):
            start, stop = (min(max(end - offset, 0), param.numel()) for end in (first, first + master.numel()))
            piece = Piece.flat(names[param], tuple(param.shape), start, stop)
            spans.append(Span(offset + start - first if piece.numel else 0, piece, param.dtype))
        return Shard(master, tuple(spans), index)


class BF16Stage1(FlatGroups):
    """Stage 1 with bf16 weights and fp32 accumulation."""

    def shards(self) -> list[Shard]:
        groups = zip(self.zero.fp32_groups_flat_partition, self.zero.bf16_groups, strict=True)
        return [
            self._partition(index, master, params, accumulate(map(torch.numel, params), initial=0))
            for index, (master, params) in enumerate(groups)
        ]

    def masters_and_copies(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        copies = self._own_partitions(self.zero.bf16_partitioned_groups)
        return zip(self.zero.fp32_groups_flat_partition, copies, strict=True)


class Stage1And2(FlatGroups):
    def shards(self) -> list[Shard]:
        # Not from `_hp_mapping`, which ignores the order that round_robin_gradients gives the weights.
        zero = self.zero
        layouts = (
            zero.single_partition_of_fp32_groups,
            zero.round_robin_bit16_groups,
            zero.round_robin_bit16_offsets,
        )
        return [self._partition(index, *layout) for index, layout in enumerate(zip(*layouts, strict=True))]

    def masters_and_copies(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        copies = self._own_partitions(self.zero.parallel_partitioned_bit16_groups)
        return zip(self.zero.single_partition_of_fp32_groups, copies, strict=True)

    def fuse_step(self, wanted: bool) -> None:
        fused.install(self.zero, fused.stage_1_and_2_step if wanted else None)


class Stage3(DeepSpeed):
    """ZeRO-3. Each weight is cut into equal parts. A rank's parts lie end to end in one master for each sub-group."""

    sharded = switches_together = True

    def shards(self) -> list[Shard]:
        zero, names = self.zero, self.names().parameters
        shards = []
        for index, (master, params) in enumerate(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)):
            offsets = accumulate((param.partition_numel() for param in params), initial=0)
            spans = [_part(param, names[param], offset) for param, offset in zip(params, offsets, strict=False)]
            shards.append(Shard(master, tuple(spans), zero.sub_group_to_group_id[index]))
        return shards

    def shard(self, tensor: torch.Tensor, name: str) -> Shard:
        part = getattr(tensor, "ds_tensor", None)
        return super().shard(tensor, name) if part is None else Shard(part, (_part(tensor, name, 0),))

    def masters_and_copies(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        return zip(self.zero.fp32_partitioned_groups_flat, self.zero.fp16_partitioned_groups_flat, strict=True)

    @contextmanager
    def editing(self) -> Iterator[None]:
        # A look can come from inside a save, or the user's GatheredParameters. Each must find gathered what it left so.
        gathered = [param for param in self.engine.parameters() if param.ds_status.name == "AVAILABLE"]
        with super().editing():
            yield
        if gathered:
            gathered[0].all_gather(gathered)

    def release(self) -> None:
        self.zero._partition_all_parameters()

    def publish(self) -> None:
        zero = self.zero
        for index in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(index)
        for param in self.engine.parameters():
            param.ds_secondary_tensor = None  # hpZ's copy; DeepSpeed's own method skips frozen weights

    def adopt(self) -> None:
        super().adopt()
        # Padding can start as whatever was in memory, and a NaN there would look like an edit at every switch.
        for shard, (_, copy) in zip(self.shards(), self.masters_and_copies(), strict=True):
            ends = [span.offset for span in shard.spans[1:]] + [shard.tensor.numel()]
            for span, end in zip(shard.spans, ends, strict=True):
                shard.tensor.data[span.offset + span.piece.numel : end] = 0
                copy.data[span.offset + span.piece.numel : end] = 0

    def fuse_step(self, wanted: bool) -> None:
        fused.install(self.zero, fused.stage_3_step if wanted else None)


def _part(param: Any, name: str, offset: int) -> Span:
    size, rank = param.partition_numel(), dist.get_rank(param.ds_process_group)
    start, stop = min(rank * size, param.ds_numel), min((rank + 1) * size, param.ds_numel)
    return Span(offset, Piece.flat(name, tuple(param.ds_shape), start, stop), param.dtype)
