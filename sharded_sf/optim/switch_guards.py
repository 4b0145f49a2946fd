"""Reasons to doubt that an automatic switch would give the x that the user expects. Each raises, and names the fix."""

import torch
from torch.nn import Module

from sharded_sf.optim.entries import local

_SAMPLE = 64  # elements


class WeightSample:
    """A few elements of one weight, as the optimizer left them.

    An EMA that is copied into the model for validation cannot be told from an edit of y, and would be shifted like one.
    """

    def __init__(self, stepped: list[torch.Tensor]) -> None:
        large = [weight for weight in stepped if weight.dim() > 1 and local(weight).is_contiguous()] or stepped
        self._weight = large[len(large) // 2]
        self._address = -1

    def take(self) -> None:
        """Remember the sampled elements as they are now. This runs at every step, so it must stay cheap."""
        if local(self._weight).data_ptr() != self._address:
            with torch.inference_mode(False):
                self._address, self._live = local(self._weight).data_ptr(), self._read()
                self._taken = self._live.clone()
        self._taken.copy_(self._live)

    def is_overwritten(self) -> bool:
        now = self._live if local(self._weight).data_ptr() == self._address else self._read()
        if now.shape != self._taken.shape or torch.equal(now, taken := self._taken.to(now)):
            return False
        return 2 * int(((now != taken) & (now == now)).sum()) > len(now)

    def _read(self) -> torch.Tensor:
        weight = local(self._weight).detach()
        return (weight.view(-1) if weight.is_contiguous() else weight.as_strided((1,), (1,)))[:_SAMPLE]


def refuse_overwritten() -> None:
    raise RuntimeError(
        "the weights were overwritten since the last step, so it is unclear whether they should now switch to x. "
        "If the loop swaps in an EMA or other weights, call sharded_sf.attach(model, optimizer, follow=False) at the "
        "start, or swap inside `with sharded_sf.averaged(optimizer):`. That block also honours an edit of y."
    )


def check_not_traced() -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError("the weights cannot switch to x inside a trace or an export: call optimizer.eval() first")


def check_not_merged(model: Module, trained: list[torch.Tensor]) -> None:
    """Raise if an adapter was merged into the model while its weights showed y.

    An adapter's merge reads its weights past every hook, and so takes y.
    """
    present = set(model.parameters())
    is_unloaded = 2 * sum(weight in present for weight in trained) < len(trained)
    if is_unloaded or any(getattr(module, "merged", False) is True for module in model.modules()):
        raise RuntimeError(
            "the trained weights were merged into the model, or replaced in it, while they showed y. Call "
            "optimizer.eval() before merge_and_unload() or merge_adapter(), and shard a model before you train it."
        )
