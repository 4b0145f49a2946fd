"""What the batches are drawn from."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

log = logging.getLogger(__name__)


class OutOfData(Exception):
    """A source that may not repeat has come to its end."""


@dataclass(kw_only=True)
class SequenceOrder:
    """How a source's tokens become sequences."""

    length: int  # one more than the context: the last token is only a label
    seed: int
    repeat: bool


@dataclass(kw_only=True)
class Source(ABC):
    """An endless, or else finite, series of sequences that the seed fixes."""

    name: str
    order: SequenceOrder
    fingerprint: str
    origin: str  # its path and size, for messages
    validation: np.ndarray

    @abstractmethod
    def read(self, first: int, count: int, wanted: np.ndarray) -> np.ndarray:
        """Go over the `count` sequences from number `first`, and return those at the offsets `wanted`."""

    def tell(self) -> Any:
        """Return what `seek` needs beside the number of the next sequence, as JSON."""
        return None

    def seek(self, position: Any) -> None:  # noqa: B027 - most sources need no position
        """Go on from where `tell` was called, or from the start if `position` is None."""

    def _start_again(self, epoch: int) -> None:
        if not self.order.repeat:
            raise OutOfData(self.name)
        if epoch == 1:
            log.info("%s has run out; from here on it repeats, in a new order each time", self.name)
