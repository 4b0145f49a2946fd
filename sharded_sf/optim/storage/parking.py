"""Host memory in which y waits while the weights show x."""

from itertools import accumulate

import torch

from sharded_sf.optim.entries import local, real_dtype

_ALIGNMENT = 64  # bytes


class Parking:
    """A place for each weight, cut from one buffer that is made at first need and then reused."""

    def __init__(self) -> None:
        self._places: dict[torch.Tensor, torch.Tensor] = {}

    def places(self, params: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return a tensor for each weight, with its local layout and the type of the arithmetic."""
        try:
            return list(map(self._places.__getitem__, params))
        except KeyError:
            self._allocate([param for param in params if param not in self._places])
            return self.places(params)

    def _allocate(self, params: list[torch.Tensor]) -> None:
        layouts = [torch.empty_like(local(param), dtype=real_dtype(param.dtype), device="meta") for param in params]
        starts = list(accumulate((-(-like.nbytes // _ALIGNMENT) * _ALIGNMENT for like in layouts), initial=0))
        # A GPU's kernels read and write pinned memory directly, at the speed of the bus.
        pinned = any(local(param).is_cuda for param in params)
        buffer = torch.zeros(starts[-1], dtype=torch.uint8, pin_memory=pinned).numpy()
        for param, like, start in zip(params, layouts, starts, strict=False):
            # Through numpy, each place is a storage of its own. Pickling a view would write the whole buffer.
            flat = buffer[start : start + like.nbytes].view(str(like.dtype).removeprefix("torch."))
            self._places[param] = torch.from_numpy(flat).as_strided(like.shape, like.stride())
