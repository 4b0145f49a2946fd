"""Weights that no hooked forward pass covers, such as a LightningModule's own `cls_token`.

Lightning never calls its root module, so such a weight can be used, loaded or copied before any hook has run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_COPY_METHODS = ("__deepcopy__", "__reduce_ex__")


class UnhookedWeights:
    """Notices when such weights are copied, loaded, or used in a graph."""

    def __init__(self) -> None:
        self.weights: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._graph_mark: int | None = None

    def watch(self, weights: list[torch.Tensor], before_read: Callable[[], None]) -> None:
        """Call `before_read` from now on whenever one of these weights is copied or pickled."""
        for weight in self.weights:
            for name in _COPY_METHODS:
                vars(weight).pop(name, None)
        self.weights = weights
        for weight in weights:
            vars(weight).update({name: partial(_copy_at_x, weight, name, before_read) for name in _COPY_METHODS})
        self.mark()

    def mark(self) -> None:
        """Remember the weights' versions. Call it whenever the optimizer has written them."""
        if self.weights:
            self._versions, self._graph_mark = _versions_of(self.weights), _autograd_operations()

    def may_be_in_a_graph(self) -> bool:
        """Tell whether autograd has recorded any operation since `mark`."""
        return bool(self.weights) and (self._graph_mark is None or self._graph_mark != _autograd_operations())

    @contextmanager
    def keeping_what_was_loaded(self) -> Iterator[None]:
        """Protect the root's own weights, which are loaded first, from the switch at the start of a load."""
        pairs = zip(self.weights, self._versions, _versions_of(self.weights), strict=True)
        loaded = [(weight, weight.detach().clone()) for weight, before, now in pairs if now != before]
        yield
        for weight, values in loaded:
            weight.detach().copy_(values)


def _copy_at_x(weight: torch.Tensor, name: str, before_read: Callable[[], None], argument: Any) -> Any:
    before_read()
    ours = {method: vars(weight).pop(method) for method in _COPY_METHODS if method in vars(weight)}
    try:
        return getattr(weight, name)(argument)
    finally:
        vars(weight).update(ours)


def _versions_of(weights: list[torch.Tensor]) -> list[int]:
    return [weight._version for weight in weights]


def _autograd_operations() -> int | None:
    count = getattr(torch.autograd, "_get_sequence_nr", None)  # private. Without it, we assume the worst.
    return count() if count else None
