"""The numbers that a step leaves on the device. The host may read them a step later, and so need not wait for them."""

import math
import time
from collections.abc import Callable

import torch


class DeviceTimestamp:
    """The time at which the device finishes what has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceTimestamp") -> float:
        self.wait()
        if self._event is not None and earlier._event is not None:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._on_host - earlier._on_host


class StepOutcome:
    """A step's gradient norm and loss, on their way to the host.

    Args:
        norm_and_loss: their means over the ranks.
        take_back: what makes the optimizer forget the step, if the device has skipped it.
    """

    def __init__(self, norm_and_loss: torch.Tensor, take_back: Callable[[], None] | None = None) -> None:
        self._values, self._take_back = norm_and_loss.to("cpu", non_blocking=True), take_back
        self.finished = DeviceTimestamp(norm_and_loss.device)

    def read(self) -> tuple[float, float]:
        """Wait for the step, and return its norm and loss. Call it before the optimizer is next used."""
        self.finished.wait()
        grad_norm, loss = self._values.tolist()
        if self._take_back and not math.isfinite(grad_norm):
            self._take_back()
        return grad_norm, loss
