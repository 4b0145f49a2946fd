"""Sophia and SophiaG+, as baselines."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from sharded_sf.engines.wrappers import unwrap
from sharded_sf.kernels import Element, Value
from sharded_sf.optim.base import CountersAndScalars, KernelOptimizer
from sharded_sf.optim.entries import local, real_dtype
from sharded_sf.optim.hyperparameters import check_hyperparameters
from sharded_sf.optim.weights import correction_slot, load_gradient, load_weight, store_weight
from sharded_sf.optim.work import Cohort, StepWork
from sharded_sf.rules import sophia
from sharded_sf.rules.values import moving_average


def _average(e: Element, slot: str, sample: Value, rate: Value) -> Value:
    average = moving_average(e.load(slot), sample, rate)
    e.store(slot, average)
    return average


def _step(e: Element) -> None:
    g, k = load_gradient(e), e.scalars(sophia.SophiaCoefficients)
    m = _average(e, "m", g, k.m_rate)
    if "m_slow" in e:
        m = sophia.blend(m, _average(e, "m_slow", g, k.slow_rate))
    store_weight(e, sophia.update(load_weight(e), m, e.load("h"), k))


def _estimate(e: Element) -> None:
    g = load_gradient(e)
    _average(e, "h", g * g, e.scalar("h_rate"))


class Sophia(KernelOptimizer):
    """Sophia, with the Gauss-Newton-Bartlett estimate h of the Hessian's diagonal.

    Every 10 steps, take the gradient of the loss on labels sampled from the model, and call `update_hessian()`. Under
    DeepSpeed, use `estimating_hessian`.

    Args:
        params: parameters or groups, as for any torch optimizer.
        lr: the learning rate.
        betas: the decay rates of the momentum and of h.
        rho: ρ. An element's update is clipped where its momentum exceeds ρ·B·h.
        weight_decay: decoupled, as in AdamW.
        tokens_per_step: B, the tokens in a batch over all ranks.
    """

    estimating = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.0,
        tokens_per_step: int | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "rho": rho, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "tokens_per_step": tokens_per_step})

    @torch.no_grad()
    def update_hessian(self) -> None:
        """Update h from the current gradients."""
        self._require_batch_size()
        works = self._gather()
        if not works:
            raise RuntimeError(
                "update_hessian() found no gradients. DeepSpeed keeps them to itself: run the engine's "
                "backward and step inside `with sharded_sf.estimating_hessian(optimizer):`"
            )
        for work in works:
            self._launch(_estimate, work, self._hessian_rate)

    def clipped(self, param: torch.Tensor, group: Mapping[str, Any]) -> torch.Tensor:
        """Return which local elements of a tensor that the optimizer steps were clipped in the last step."""
        state = self.state[param]
        m = local(state["m"])
        if "m_slow" in state:
            m = sophia.blend(m, local(state["m_slow"]))
        return sophia.ratio(m, local(state["h"]), self._coefficients(group, state["step"])).abs() >= 1

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {"m": real_dtype(dtype), "h": real_dtype(dtype), **correction_slot(dtype, type(self).__name__)}

    def _update(self, work: StepWork) -> None:
        if self.estimating:
            self._launch(_estimate, work, self._hessian_rate)
        else:
            self._launch(_step, work, self._advance)

    def _require_batch_size(self) -> None:
        if any(group["tokens_per_step"] is None for group in self.param_groups):
            raise ValueError("Sophia needs tokens_per_step, the tokens in a batch over all ranks, to use h")

    def _hessian_rate(self, cohort: Cohort) -> CountersAndScalars:
        return {}, {"h_rate": 1 - cohort.group["betas"][1]}

    def _advance(self, cohort: Cohort) -> CountersAndScalars:
        step = cohort["step"] + 1
        return {"step": step}, self._coefficients(cohort.group, step)._asdict()

    def _coefficients(self, group: Mapping[str, Any], step: int) -> sophia.SophiaCoefficients:
        lr, h_scale = float(group["lr"]), group["rho"] * (group["tokens_per_step"] or 0)
        return sophia.SophiaCoefficients(lr, lr * group["weight_decay"], h_scale, 1 - group["betas"][0])


class SophiaGPlus(Sophia):
    """Sophia with two momenta, m = 0.7·m_fast + 0.3·m_slow, and a growing ρₜ = ρ·(1 + 0.1·ln(1 + t)).

    Args:
        params, lr, rho, weight_decay, tokens_per_step: as for `Sophia`.
        betas: the decay rates of m_fast and of h.
        slow_beta: the decay rate of m_slow.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.0,
        tokens_per_step: int | None = None,
        slow_beta: float = 0.999,
    ) -> None:
        super().__init__(params, lr, betas, rho, weight_decay, tokens_per_step)
        check_hyperparameters({"slow_beta": slow_beta})
        for group in self.defaults, *self.param_groups:
            group.setdefault("slow_beta", slow_beta)

    def _slots(self, group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {**super()._slots(group, dtype), "m_slow": real_dtype(dtype)}

    def _coefficients(self, group: Mapping[str, Any], step: int) -> sophia.SophiaCoefficients:
        k = super()._coefficients(group, step)
        return k._replace(h_scale=k.h_scale * (1 + 0.1 * math.log(1 + step)), slow_rate=1 - group["slow_beta"])


@contextmanager
def estimating_hessian(optimizer: Any) -> Iterator[None]:
    """Make the steps inside this block update only Sophia's h. They clip nothing, and move no weight or counter.

    Run one whole batch in the block as usual, with labels sampled from the model. This works under every engine.

    Args:
        optimizer: `Sophia` or `SophiaGPlus`, or a stack's wrapper of one.
    """
    bare = unwrap(optimizer)
    if not isinstance(bare, Sophia):
        raise TypeError(f"estimating_hessian() takes Sophia or SophiaGPlus, not {type(bare).__name__}")
    bare.require_engine("estimating_hessian()")
    bare._require_batch_size()
    with bare.engine.uncounted_step() if bare.engine else nullcontext():
        bare.estimating = True
        try:
            yield
        finally:
            bare.estimating = False
