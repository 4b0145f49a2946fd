"""What `RefinedSFMuon` and `Muon` share: a step in which matrices and other weights go different ways."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch

from sharded_sf.engines.base import Engine
from sharded_sf.kernels import Element, ElementRun, rounding
from sharded_sf.kernels.element import Function
from sharded_sf.optim.base import CountersAndScalars, KernelOptimizer
from sharded_sf.optim.entries import local, new_slot, real_dtype
from sharded_sf.optim.matrices.exchange import Parcel
from sharded_sf.optim.matrices.layout import MatrixLayout, WeightPlace
from sharded_sf.optim.work import Cohort, StepWork
from sharded_sf.rules import muon


@cache
def _look_ahead_kernel(slot: str) -> Function:
    def look_ahead(e: Element) -> None:
        gradient = e.load("grad") * e.scalar("grad_scale")
        momentum, matrix = muon.look_ahead(gradient, e.load(slot), e.scalar("momentum_rate"))
        if e.dtypes[slot] == "bfloat16":
            noise = rounding.noise(e.position(), e.scalar("seed", "int32"))
            e.store_bits(slot, rounding.stochastic_bf16(momentum.to("float32"), noise))
        else:
            e.store(slot, momentum)
        e.store("sent", matrix)

    return look_ahead


class _WorkSlice(NamedTuple):
    """Consecutive elements of one of a `StepWork`'s tensors, with operands that lie elsewhere."""

    job: int
    run: ElementRun
    others: dict[str, torch.Tensor]


class MatrixOptimizer(KernelOptimizer):
    """An optimizer that orthogonalises the updates of hidden matrices.

    Subclasses name two slots, and give `_advance` and two kernels.

    `_slots` leaves out the Adam slot, which is allocated here, for those weights alone that take Adam's direction.
    """

    MOMENTUM_SLOT: ClassVar[str]  # a matrix keeps M here, and any other weight one of Adam's moments
    ADAM_SLOT: ClassVar[str]  # Adam's other moment

    def _start_detached(self) -> None:
        super()._start_detached()
        self._layout: MatrixLayout | None = None
        self.loaded_as_matrix: dict[torch.Tensor, bool] = {}  # what `load_state_dict` saw, until the model is known

    def _advance(self, cohort: Cohort) -> CountersAndScalars:
        raise NotImplementedError

    def _kernels(self) -> tuple[Function, Function]:
        """Return two kernels: the step in Adam's direction, and the step that is given a matrix's u as "grad"."""
        raise NotImplementedError

    def needs_adam_slot(self, group: Mapping[str, Any]) -> bool:
        return True

    def roles(self) -> dict[str, str]:
        """Return "matrix" or "adam" for each weight's name.

        It needs the model: call it after a forward pass or `attach`.
        """
        if self.engine is None and self.search.is_on:
            raise RuntimeError("the roles come from the model: run a forward pass, or call sharded_sf.attach, first")
        return {name: "matrix" if place.stack else "adam" for name, place in self.layout().places.items()}

    def layout(self) -> MatrixLayout:
        if self._layout is None or self._layout.key != MatrixLayout.key_of(self):
            self.attachment.refresh(self)
            self._layout = MatrixLayout(self, self._layout)
        return self._layout

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if "use_muon" in group:  # other packages' key
            raise ValueError('"use_muon" would be ignored: leave it out, or say "matrix": True or False')

    def allocate(self, param: torch.Tensor, group: Mapping[str, Any]) -> None:
        super().allocate(param, group)
        if not self.needs_adam_slot(group) or self.ADAM_SLOT in self.state[param]:
            return
        with torch.inference_mode(False):
            if self.engine is None:  # the roles are not known yet; the first step frees what is not needed
                self.state[param][self.ADAM_SLOT] = new_slot(param, real_dtype(param.dtype))
            else:
                self.fit_adam_slot(param, self.layout())

    def allocate_all(self, engine: Engine) -> None:
        self.layout()  # now, since inside its step ZeRO shows one group at a time
        super().allocate_all(engine)

    def fit_adam_slot(self, param: torch.Tensor, layout: MatrixLayout) -> None:
        """Give the Adam slot the size that the roles call for. A matrix keeps only its key, for torch's loaders."""
        state, places = self.state[param], layout.places_in[param]
        slot, real = state.get(self.ADAM_SLOT), real_dtype(param.dtype)
        numel = sum(place.span.piece.numel for place in places if not place.stack)
        if all(place.stack for place in places):
            state[self.ADAM_SLOT] = None
        elif slot is None:
            packed = layout.packs_adam_slot
            state[self.ADAM_SLOT] = param.new_zeros(numel, dtype=real) if packed else new_slot(param, real)
        elif slot.shape != ((numel,) if layout.packs_adam_slot else param.shape):
            raise RuntimeError("the optimizer's state was saved with other weights as matrices")

    def prepare_step(self) -> None:
        self.require_engine("a step on whole matrices")
        for place in self.layout().guessed:
            if place.shard.tensor.grad is not None:
                raise RuntimeError(
                    f"the weight of shape {place.span.piece.shape} belongs to no module that has been called, so it is "
                    "unclear whether it is a hidden matrix or an output layer. Call sharded_sf.attach(model, "
                    'optimizer) with the whole model first, or set "matrix" in its group'
                )
        self.check_loaded_roles()
        super().prepare_step()

    def check_loaded_roles(self) -> None:
        """Raise if loaded state was trained in another role, in which a momentum would be read as Adam's v."""
        if not self.loaded_as_matrix:
            return
        layout = self.layout()
        for param, was_matrix in self.loaded_as_matrix.items():
            places = layout.places_in.get(param)
            if places and all(bool(place.stack) != was_matrix for place in places):
                raise RuntimeError(
                    f"{places[0].span.piece.name} was {'' if was_matrix else 'not '}trained as a matrix in the loaded "
                    "state, but would change its role now. Roles come from the model once it is called or attached, "
                    'and from shapes until then: resume as the run was trained, or set "matrix" in its group'
                )
        layout.stepped.update(self.loaded_as_matrix.keys() & layout.places_in.keys())
        self.loaded_as_matrix.clear()

    def _update(self, work: StepWork) -> None:
        layout, advances = self.layout(), [self._advance(cohort) for cohort in work.cohorts]
        pairs = list(zip(work.cohorts, advances, strict=True))
        scalars = [
            {**own, "momentum_rate": 1 - cohort.group["momentum"], "grad_scale": self._grad_scale}
            for cohort, (_, own) in pairs
        ]
        adam_step, matrix_step = self._kernels()
        matrices, others = self._sort(work, layout)
        for cuts in others:
            self._launch_cuts(adam_step, work, work.columns, cuts, scalars)

        def run(function: Function, columns: Any, operand: str, own: Any, parcels: Any, stretches: Any) -> None:
            cuts = [_cut_of(matrices, parcel, {operand: part}) for parcel, part in zip(parcels, stretches, strict=True)]
            self._launch_cuts(function, work, columns, cuts, own)

        inputs = {name: work.columns[name] for name in ("grad", self.MOMENTUM_SLOT)}
        outputs = {name: column for name, column in work.columns.items() if name not in inputs}
        fill = partial(run, _look_ahead_kernel(self.MOMENTUM_SLOT), inputs, "sent", scalars)
        apply = partial(run, matrix_step, outputs, "grad", [own | {"grad_scale": 1.0} for own in scalars])
        for exchange in layout.exchanges(matrices) if matrices else ():
            exchange.run(work.columns["weight"][0].device, fill, apply)
        for cohort, (counters, _) in pairs:
            self._count_step(cohort, counters)

    def _sort(
        self, work: StepWork, layout: MatrixLayout
    ) -> tuple[dict[str, tuple[int, WeightPlace]], list[list[_WorkSlice]]]:
        """Separate the matrices, by name, from the other weights, which come in lots that have the same operands."""
        matrices, lots = {}, defaultdict(list)
        layout.stepped.update(work.params)
        for job, param in enumerate(work.params):
            has_slot = self.needs_adam_slot(work.cohorts[work.cohort_of[job]].group)
            if has_slot:
                self.fit_adam_slot(param, layout)
            for place in layout.places_in[param]:
                offset, piece, _ = place.span
                if place.stack:
                    matrices[piece.name] = job, place
                elif piece.numel:
                    slot = self.state[param][self.ADAM_SLOT] if has_slot else None
                    others = {} if slot is None else {self.ADAM_SLOT: _cut(local(slot), place.adam_offset, piece.numel)}
                    lots[has_slot].append(_WorkSlice(job, ElementRun(offset, piece.numel, piece.position), others))
        return matrices, list(lots.values())

    def _launch_cuts(
        self,
        function: Function,
        work: StepWork,
        whole: Mapping[str, list[torch.Tensor]],
        cuts: Sequence[_WorkSlice],
        scalars: Sequence[Mapping[str, float]],
    ) -> None:
        if not cuts:
            return
        columns = {name: [_cut(col[job], *run[:2]) for job, run, _ in cuts] for name, col in whole.items()}
        first = next(iter(columns.values()))
        for name in cuts[0].others:
            columns[name] = [_shaped_like(cut.others[name], like) for cut, like in zip(cuts, first, strict=True)]
        sets = [work.cohort_of[cut.job] for cut in cuts]
        self._launcher.run(
            function, columns, scalars, sets, runs=lambda: [[cut.run._replace(offset=0)] for cut in cuts]
        )


def _cut_of(
    matrices: Mapping[str, tuple[int, WeightPlace]], parcel: Parcel, others: dict[str, torch.Tensor]
) -> _WorkSlice:
    job, place = matrices[parcel.name]
    offset, piece, _ = place.span
    return _WorkSlice(job, ElementRun(offset + parcel.start, parcel.numel, piece.position + parcel.start), others)


def _cut(tensor: torch.Tensor, start: int, numel: int) -> torch.Tensor:
    """Return a view of some row-major elements. They are whole rows of the first dimension, so any strides will do."""
    if numel == tensor.numel():
        return tensor
    row = prod(tensor.shape[1:])
    return tensor[start // row : (start + numel) // row]


def _shaped_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.shape == like.shape else tensor.view(like.shape)
