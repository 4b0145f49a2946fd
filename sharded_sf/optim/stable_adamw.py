"""StableAdamW, as a baseline."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from sharded_sf.kernels import Element
from sharded_sf.optim.base import CountersAndScalars, KernelOptimizer
from sharded_sf.optim.entries import real_dtype
from sharded_sf.optim.weights import correction_slot, load_gradient, load_weight, store_weight
from sharded_sf.optim.work import Cohort, StepWork
from sharded_sf.rules import stable_adamw


def _measure(e: Element) -> None:
    e.add_to_sum(
        stable_adamw.squared_gradient_over_v(
            load_gradient(e), e.load("v"), e.scalars(stable_adamw.StableAdamWCoefficients)
        )
    )


def _step(e: Element) -> None:
    k = e.scalars(stable_adamw.StableAdamWCoefficients)
    p, m, v = stable_adamw.update(load_gradient(e), load_weight(e), e.load("m"), e.load("v"), e.factor(), k)
    store_weight(e, p)
    e.store("m", m)
    e.store("v", v)


class StableAdamW(KernelOptimizer):
    """AdamW that lowers a tensor's rate when its gradient outgrows v.

    Args:
        params, lr, betas, eps, weight_decay: as for `torch.optim.AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {"m": real_dtype(dtype), "v": real_dtype(dtype), **correction_slot(dtype, "StableAdamW")}

    def prepare_step(self) -> None:
        self.require_engine("a mean over each whole tensor")

    def _update(self, work: StepWork) -> None:
        sums = self._launch(_measure, work, lambda cohort: ({}, self._advance(cohort)[1]), by_piece=True)
        self._launch(_step, work, self._advance, by_piece=True, factors=self._tensor_means(work, sums))

    def _advance(self, cohort: Cohort) -> CountersAndScalars:
        step = cohort["step"] + 1
        return {"step": step}, stable_adamw.coefficients(cohort.group, step)._asdict()
