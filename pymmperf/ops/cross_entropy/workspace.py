"""The buffers of one run of the chunk loop."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class Workspace:
    """Named buffers that every chunk reuses. Fresh temporaries would fragment the heap beyond the budget."""

    def __init__(self, device: torch.device, huge_pages: bool) -> None:
        self._device, self._huge_pages = device, huge_pages
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor that the caller keeps."""
        if self._huge_pages:
            return torch.ops.pymmperf_native.empty_in_huge_pages(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Valid until the next request for `name` and `dtype`. The first request should be the largest."""
        size, kept = math.prod(shape), self._buffers.get((name, dtype))
        if kept is None or len(kept) < size:
            kept = self._buffers[name, dtype] = self.allocate((size,), dtype)
        return kept[:size].view(shape)

    def cast(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else self.buffer(name, tensor.shape, dtype).copy_(tensor)
