"""Muon's direction for hidden matrices and Adam's for the other weights: Schedule-Free, and with a schedule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from sharded_sf.kernels import Element
from sharded_sf.kernels.element import Function
from sharded_sf.optim.base import CountersAndScalars
from sharded_sf.optim.entries import real_dtype
from sharded_sf.optim.hyperparameters import Default
from sharded_sf.optim.matrices.optimizer import MatrixOptimizer
from sharded_sf.optim.matrices.saved_state import MatrixState, ScheduleFreeMatrixState
from sharded_sf.optim.schedule_free import ScheduleFree
from sharded_sf.optim.weights import correction_slot, load_gradient, load_weight, store_weight
from sharded_sf.optim.work import Cohort, StepWork
from sharded_sf.rules import adam, muon


class RefinedSFMuon(ScheduleFree, MatrixOptimizer):
    """Refined Schedule-Free Muon. It is used as `RefinedSFAdamW` is.

    Hidden matrices move along their orthogonalised momentum. Embeddings, the output layer and vectors take Adam's
    direction, at the same rate. `roles()` shows which is which, and a group's `"matrix": True` or `False` overrides it.

    Args:
        params: parameters or groups, as for any torch optimizer.
        lr: the learning rate. It needs no decay.
        betas: β1 places y between z (0) and x (1); β2 is for Adam's direction.
        momentum: μ, for the matrices. Keep β1 low, because this already smooths the update.
        inner_momentum: the momentum of Adam's direction. Above 0 it takes 4 bytes for each of those weights.
        eps, weight_decay, weight_decay_at, warmup_steps, decoupling_c, storage, r, weight_lr_power: as for
            `RefinedSFAdamW`.
    """

    DIRECTION = muon.ADAM_PART
    MOMENTUM_SLOT, ADAM_SLOT = "v", "m"

    def __init__(
        self,
        params: ParamsT,
        lr: float = Default(1.4e-2),
        betas: tuple[float, float] = (0.45, 0.99),
        eps: float = 1e-8,
        weight_decay: float = Default(0.06),
        warmup_steps: int = 0,
        decoupling_c: float | None = 8.0,
        storage: str = "full",
        *,
        momentum: float = 0.8,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        inner_momentum: float = 0.8,
        weight_decay_at: str = "z",
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            decoupling_c=decoupling_c,
            storage=storage,
            momentum=momentum,
            r=r,
            weight_lr_power=weight_lr_power,
            inner_momentum=inner_momentum,
            weight_decay_at=weight_decay_at,
        )

    def needs_adam_slot(self, group: Mapping[str, Any]) -> bool:
        return bool(group["inner_momentum"])

    def saved_state(self) -> ScheduleFreeMatrixState:
        return ScheduleFreeMatrixState(self)

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {slot: own for slot, own in super()._slots(group, dtype).items() if slot != self.ADAM_SLOT}

    def _directions(self) -> list[Any]:
        return [muon.ADAM_PART, muon.MATRIX_PART]

    def _kernels(self) -> tuple[Function, Function]:
        return self.modes.storage.step_kernel(muon.ADAM_PART), self.modes.storage.step_kernel(muon.MATRIX_PART)

    def _launch_step(self, work: StepWork) -> None:
        MatrixOptimizer._update(self, work)


def _adamw_step(e: Element) -> None:
    move, slots = adam.update(load_gradient(e), {"v": e.load("v"), "m": e.load("m")}, e.scalars(adam.AdamCoefficients))
    for name, value in slots.items():
        e.store(name, value)
    weight = load_weight(e)
    store_weight(e, weight - (weight * e.scalar("decay") + move))


def _matrix_step(e: Element) -> None:
    weight = load_weight(e)
    store_weight(e, weight - (weight * e.scalar("decay") + e.load("grad") * e.scalar("rate")))


class Muon(MatrixOptimizer):
    """Ordinary Muon, with AdamW for the weights that are no hidden matrices. It wants a rate that decays.

    It has `RefinedSFMuon`'s roles and sharding, and is here as the baseline for that.

    Args:
        params: parameters or groups, as for any torch optimizer.
        lr: the learning rate of both parts.
        betas, eps: AdamW's.
        weight_decay: decoupled, as in AdamW.
        momentum: μ, for the matrices.
    """

    MOMENTUM_SLOT, ADAM_SLOT = "m", "v"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, defaults)

    def saved_state(self) -> MatrixState:
        return MatrixState(self)

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {"m": real_dtype(dtype), **correction_slot(dtype, "Muon")}

    def _kernels(self) -> tuple[Function, Function]:
        return _adamw_step, _matrix_step

    def _advance(self, cohort: Cohort) -> CountersAndScalars:
        group, step, rate = cohort.group, cohort["step"] + 1, float(cohort.group["lr"])
        k = adam.coefficients({**group, "inner_momentum": group["betas"][0]}, step, rate)
        return {"step": step}, {**k._asdict(), "rate": rate, "decay": rate * group["weight_decay"]}
