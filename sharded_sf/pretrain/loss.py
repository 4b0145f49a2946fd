"""The cross-entropy of a language model, worked out a few rows at a time so that it never holds all the logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sharded_sf.pretrain.model import whole_shape

NO_LABEL = -100
# The logits in a chunk. Each chunk adds to the whole gradient of the output layer, so a GPU wants long ones.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}

# Runs the model on some tokens, and returns its output.
Forward = Callable[[torch.Tensor], Any]


def summed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    # Compiled, the cast fuses with the reduction, and no fp32 copy of the logits is made.
    return F.cross_entropy(logits.float(), labels, reduction="sum", ignore_index=NO_LABEL)


def draw_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Draw one token from each row's distribution. Unlike `multinomial`, this does not raise on a NaN."""
    weights = logits.float().softmax(-1)
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1)


class Loss:
    """Sums the cross-entropy of a forward pass.

    Under ZeRO-3 and FSDP2 the output layer is whole only while it is being called. So for a pass in chunks, that layer
    itself returns the loss in place of the logits.
    """

    def __init__(self, model: Any, forward: Forward, device: torch.device, *, compiled: bool) -> None:
        self._head, self._forward, self._device = model.get_output_embeddings(), forward, device
        self._cross_entropy = torch.compile(summed_cross_entropy, dynamic=False) if compiled else summed_cross_entropy
        self.chunk_rows: int | None = None  # until `enable_chunks` finds them possible

    def enable_chunks(self) -> bool:
        """Use chunks from now on, unless the model's logits are more than the result of a linear layer.

        Every rank calls this, in eval mode and without gradients. Gemma, for one, caps its logits.
        """
        if type(self._head) is not nn.Linear or "forward" in vars(self._head):
            return False
        marked = torch.linspace(-1000, 1000, 7, device=self._device).view(1, 1, -1)
        try:
            with self._head_computing(lambda hidden: marked.clone() + 0 * hidden.sum().nan_to_num(0, 0, 0)):
                logits = self._forward(torch.zeros(1, 2, dtype=torch.int64, device=self._device)).logits
        except (RuntimeError, IndexError):  # it does something that takes the logits' shape
            return False
        if logits.dtype == marked.dtype and logits.equal(marked):
            self.chunk_rows = rows_in_a_chunk(whole_shape(self._head.weight)[0], self._device)
        return self.chunk_rows is not None

    def __call__(self, tokens: torch.Tensor, labels: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        """Return the summed loss and the model's output. Without labels, they are drawn from the model's own logits."""
        labels = None if labels is None else labels.flatten()
        if self.chunk_rows is None or tokens.numel() <= self.chunk_rows:
            output = self._forward(tokens)
            return self._of_logits(output.logits.flatten(0, 1), labels), output

        def in_chunks(hidden: torch.Tensor) -> torch.Tensor:
            rows, head = hidden.flatten(0, 1), self._head
            arguments = self._of_logits, labels, self.chunk_rows, torch.is_grad_enabled()
            return _ChunkedLoss.apply(rows, head.weight, head.bias, *arguments)

        with self._head_computing(in_chunks):
            output = self._forward(tokens)
        return output.logits.squeeze(), output

    def _of_logits(self, logits: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
        if labels is None:
            labels = torch.cat([draw_tokens(rows) for rows in logits.detach().split(512)])
        return self._cross_entropy(logits, labels)

    @contextmanager
    def _head_computing(self, forward: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        self._head.forward = forward
        try:
            yield
        finally:
            del self._head.forward


def rows_in_a_chunk(vocabulary_size: int, device: torch.device) -> int:
    """Return a power of two, so that the usual micro-batches are cut into chunks of one shape."""
    return 1 << max(0, (CHUNK_LOGITS[device.type] // vocabulary_size).bit_length() - 1)


class _ChunkedLoss(torch.autograd.Function):
    """A linear layer and a summed loss. Each chunk's gradients are taken at once, so no logits are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        loss_of: Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor],
        labels: torch.Tensor | None,
        chunk_rows: int,
        with_gradients: bool,
    ) -> torch.Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        layer = [part.detach().to(dtype).requires_grad_(with_gradients) for part in (weight, bias) if part is not None]
        layer_sums = [torch.zeros_like(part, dtype=torch.float32) for part in layer if with_gradients]
        hidden_parts: list[torch.Tensor] = []
        loss = hidden.new_zeros(1, 1, 1, dtype=torch.float32)
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            with torch.set_grad_enabled(with_gradients), torch.autocast(device, enabled=False):
                rows = hidden.detach()[chunk].to(dtype).requires_grad_(with_gradients)
                chunk_loss = loss_of(F.linear(rows, *layer), None if labels is None else labels[chunk])
                gradients = torch.autograd.grad(chunk_loss, [rows, *layer]) if with_gradients else ()
            loss += chunk_loss.detach()
            hidden_parts += gradients[:1]
            for total, gradient in zip(layer_sums, gradients[1:], strict=True):
                total += gradient
        if with_gradients:
            ctx.save_for_backward(torch.cat(hidden_parts), *layer_sums)
        return loss

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = [gradient * outer[0].view(1) for gradient in ctx.saved_tensors]  # in fp32; autograd then casts them
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))
