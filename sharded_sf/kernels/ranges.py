"""Row-major ranges of tensors that have any strides, without copying the rest of the tensor."""

from collections.abc import Iterator

import torch


def read_range(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Return elements `start` to `stop` as a flat tensor: a view of a contiguous tensor, and otherwise a copy."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    return torch.cat([tensor.new_empty(0), *(part.reshape(-1) for part in _parts(tensor, start, stop))])


def write_range(tensor: torch.Tensor, start: int, values: torch.Tensor) -> None:
    parts = list(_parts(tensor, start, start + len(values)))
    for part, source in zip(parts, values.split([part.numel() for part in parts]), strict=True):
        part.copy_(source.view(part.shape))


def _parts(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    if tensor.is_contiguous() or tensor.dim() == 1:
        yield tensor.view(-1)[start:stop]
        return
    width = tensor[0].numel()
    while start < stop:
        row, column = divmod(start, width)
        rows = 0 if column else (stop - start) // width
        count = rows * width or min(stop - start, width - column)
        yield from [tensor[row : row + rows]] if rows else _parts(tensor[row], column, column + count)
        start += count
